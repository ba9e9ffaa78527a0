//! Looks users and groups up in `/etc/passwd` and `/etc/group`, by Docker's rules.

use std::fs;
use std::io::{self, ErrorKind};

use oncevm_protocol::BAD_USER;

const USERS: &str = "/etc/passwd";
const GROUPS: &str = "/etc/group";

/// Whom a program runs as, or a file is accessed as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Account {
    /// The user and the group.
    pub(crate) ids: [u32; 2],
    /// That group, and the supplementary ones.
    pub(crate) groups: Vec<u32>,
    /// A number need not have one.
    pub(crate) name: Option<String>,
    pub(crate) home: String,
    /// Whether files are accessed with root's rights.
    pub(crate) is_privileged: bool,
}

/// The names of users and groups.
pub(crate) struct Names([String; 2]);

impl Names {
    pub(crate) fn read() -> Self {
        Self([USERS, GROUPS].map(read))
    }

    /// One that has no name is given as its number.
    pub(crate) fn of(&self, ids: [u32; 2]) -> [String; 2] {
        [0, 1].map(|index| match rows(&self.0[index]).find(|row| row.id == ids[index]) {
            Some(row) => row.name.into(),
            None => ids[index].to_string(),
        })
    }
}

impl Account {
    /// `named` is `USER` or `USER:GROUP`, where each is a name or a number.
    pub(crate) fn find(named: &str) -> io::Result<Self> {
        Self::look_up(named, &read(USERS), &read(GROUPS)).map_err(|problem| {
            io::Error::new(ErrorKind::InvalidInput, format!("{BAD_USER}{problem}"))
        })
    }

    /// It has its supplementary groups if `group` is its usual one.
    pub(crate) fn with_ids([user, group]: [u32; 2]) -> io::Result<Self> {
        match Self::find(&user.to_string())? {
            account if account.ids[1] == group => Ok(account),
            account => Ok(Self { ids: [user, group], groups: vec![group], ..account }),
        }
    }

    fn look_up(named: &str, users: &str, groups: &str) -> Result<Self, String> {
        let (user, group) = named.split_once(':').unwrap_or((named, ""));
        let row = rows(users).find(|row| id(user).map_or(row.name == user, |id| row.id == id));
        let uid = id(user).or(row.as_ref().map(|row| row.id));
        let uid = uid.ok_or_else(|| format!("the guest's {USERS} has no user {user:?}"))?;
        let field = |index| row.as_ref()?.rest.split(':').nth(index).filter(|it| !it.is_empty());
        let gid = match group {
            "" => field(0).and_then(id).unwrap_or(0),
            _ => id(group)
                .or_else(|| rows(groups).find(|row| row.name == group).map(|row| row.id))
                .ok_or_else(|| format!("the guest's {GROUPS} has no group {group:?}"))?,
        };
        let name = row.as_ref().map(|row| row.name);
        let has_member = |row: &Row| row.rest.split(',').any(|member| Some(member) == name);
        let others =
            rows(groups).filter(|row| group.is_empty() && row.id != gid && has_member(row));
        Ok(Self {
            ids: [uid, gid],
            groups: [gid].into_iter().chain(others.map(|row| row.id)).collect(),
            name: name.map(String::from),
            home: field(2).unwrap_or("/").into(),
            is_privileged: false,
        })
    }

    /// What a login would set.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let names = self.name.iter().flat_map(|name| [("USER", &**name), ("LOGNAME", name)]);
        names.chain([("HOME", &*self.home)])
    }
}

/// A line of either file.
struct Row<'a> {
    name: &'a str,
    id: u32,
    /// The fields after the number.
    rest: &'a str,
}

fn rows(text: &str) -> impl Iterator<Item = Row<'_>> {
    text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ':'])).filter_map(|line| {
        let mut fields = line.splitn(4, ':');
        let (name, id) = (fields.next()?, id(fields.nth(1)?)?);
        Some(Row { name, id, rest: fields.next().unwrap_or_default() })
    })
}

/// To the kernel, `u32::MAX` means "unchanged".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// An image need not have the file.
fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn look_up(named: &str) -> Result<String, String> {
        let users =
            "# a:x:1:1\nroot:x:0:0::/root:/bin/sh\r\napp:x:70000:20::/srv:\nbare:x:7:7:::\n";
        let groups = "root:x:0:\nstaff:x:20:app\nlogs:x:30:bare,app\r\napps:x:40:apple\n";
        let Account { ids, groups, name, home, .. } = Account::look_up(named, users, groups)?;
        Ok(format!("{ids:?} {groups:?} {} {home}", name.unwrap_or_default()))
    }

    #[test]
    fn names_and_numbers_follow_dockers_rules() {
        for (named, found) in [
            ("root", "[0, 0] [0] root /root"),
            ("app", "[70000, 20] [20, 30] app /srv"),
            ("70000", "[70000, 20] [20, 30] app /srv"),
            ("app:logs", "[70000, 30] [30] app /srv"),
            ("app:99", "[70000, 99] [99] app /srv"),
            ("bare", "[7, 7] [7, 30] bare /"),
            ("123", "[123, 0] [0]  /"),
        ] {
            assert_eq!(look_up(named).unwrap(), found);
        }
        for (named, cause) in [("# a", "no user"), ("4294967295", "no user"), ("0:x", "no group")] {
            assert!(look_up(named).unwrap_err().contains(cause));
        }
    }
}
