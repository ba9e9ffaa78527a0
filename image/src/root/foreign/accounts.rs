//! Finds the user that an imported root runs as, and gives that user an account.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::input::{invalid, read_small, within};
use crate::Changed;
use crate::recipe::Inherited;
use crate::root::tree::{Owner, Tree};

/// `chosen` is the recipe's `machine.user`, which wins over `named`, the `User` of an OCI config.
pub(crate) fn set_up_user(
    tree: &Tree,
    chosen: Option<[u32; 2]>,
    named: &str,
) -> io::Result<Inherited> {
    let (mut users, mut groups) = read_tables(tree)?;
    let is_named = chosen.is_none() && !named.is_empty();
    let user = is_named.then(|| resolve(named, &users, &groups)).transpose();
    let user = user.map_err(|cause| invalid(format!("{cause}; a recipe can set machine.user")))?;
    let [uid, gid] = chosen.or(user).unwrap_or(crate::Machine::DEFAULT_USER);

    let mut inherited = Inherited { user, ..Inherited::default() };
    users.ensure(uid, "user", &format!("{gid}:user:/home/user:/bin/sh"));
    groups.ensure(gid, "user", "");
    let account = users.with_id(uid).expect("it was there or has been added");
    let (name, home) = (account.field(0), account.field(5));
    if name != "user" {
        inherited.env.extend(["USER", "LOGNAME"].map(|it| (it.into(), name.into())));
    }
    // Use the account's home only if the user owns it. Otherwise the guest's default applies.
    let is_own = |dir: &Path| {
        dir.symlink_metadata().is_ok_and(|it| uid == 0 || tree.attributes(dir, &it).owner[0] == uid)
    };
    if home.starts_with('/') && tree.resolve(home).is_ok_and(|it| it.is_dir() && is_own(&it)) {
        inherited.env.insert("HOME".into(), home.into());
    }
    users.save(tree)?;
    groups.save(tree)?;
    Ok(inherited)
}

/// Takes back the account that [`set_up_user`] added, so that a later build can use its number.
pub(crate) fn remove_added_user(tree: &Tree) -> io::Result<()> {
    let (mut users, mut groups) =
        (Table::read(tree, "/etc/passwd")?, Table::read(tree, "/etc/group")?);
    let is_added = |row: &Row| row.line.ends_with(":user:/home/user:/bin/sh");
    if let Some(user) = users.remove_last_if(is_added) {
        groups.remove_last_if(|row| row.line == format!("user:x:{}:", user.field(3)));
    }
    users.save(tree)?;
    groups.save(tree)
}

/// Who a build's command runs as.
pub(crate) struct Account {
    pub(crate) ids: Owner,
    pub(crate) groups: Vec<u32>,
    pub(crate) home: String,
}

/// `named` is a Dockerfile's `USER`, or empty for root.
pub(crate) fn account(tree: &Tree, named: &str) -> io::Result<Account> {
    let (users, groups) = read_tables(tree)?;
    let ids = resolve(named, &users, &groups)?;
    let row =
        users.with_name(named.split(':').next().unwrap_or_default()).or(users.with_id(ids[0]));
    // A user that is given a group has no others.
    let name = row.map(|row| row.field(0)).filter(|_| !named.contains(':'));
    let is_member = |row: &&Row| row.field(3).split(',').any(|member| Some(member) == name);
    let others = groups.rows.iter().filter(is_member).map(|row| row.id).filter(|id| *id != ids[1]);
    let home = row.map(|row| row.field(5)).filter(|home| !home.is_empty()).unwrap_or("/");
    Ok(Account { ids, groups: [ids[1]].into_iter().chain(others).collect(), home: home.into() })
}

/// The value of `--chown`, in which a number alone is the group too.
pub(crate) fn owner(tree: &Tree, named: &str) -> io::Result<Owner> {
    match id(named) {
        Some(id) => Ok([id, id]),
        None => read_tables(tree).and_then(|(users, groups)| resolve(named, &users, &groups)),
    }
}

/// The users and the groups, with root among them.
fn read_tables(tree: &Tree) -> io::Result<(Table, Table)> {
    let mut users = Table::read(tree, "/etc/passwd")?;
    let mut groups = Table::read(tree, "/etc/group")?;
    users.ensure(0, "root", "0:root:/root:/bin/sh");
    groups.ensure(0, "root", "");
    Ok((users, groups))
}

/// Reads `USER` or `USER:GROUP`, where each is a name or a number.
fn resolve(named: &str, users: &Table, groups: &Table) -> io::Result<[u32; 2]> {
    let find = |table: &Table, word: &str| {
        id(word).or_else(|| Some(table.with_name(word)?.id)).ok_or_else(|| {
            let path = table.path;
            invalid(format!("its user is {named:?}, but its {path} lacks {word:?}"))
        })
    };
    let (user, group) = named.split_once(':').unwrap_or((named, ""));
    let uid = if user.is_empty() { 0 } else { find(users, user)? };
    if !group.is_empty() {
        return Ok([uid, find(groups, group)?]);
    }
    let account = users.with_name(user).filter(|row| row.id == uid).or(users.with_id(uid));
    Ok([uid, account.and_then(|row| id(row.field(3))).unwrap_or(0)])
}

/// Parses an ID. `u32::MAX` is rejected because it means "unchanged" to the kernel.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// `/etc/passwd` or `/etc/group`. Only its last line is ever added or removed.
struct Table {
    path: &'static str,
    bytes: Vec<u8>,
    rows: Vec<Row>,
    is_modified: bool,
}

struct Row {
    line: String,
    id: u32,
}

impl Row {
    fn parse(line: &str) -> Option<Row> {
        // Fields become environment variables.
        let is_sane = line.len() <= 8192 && !line.contains('\0') && !line.starts_with(['#', ':']);
        Some(Row { id: id(line.split(':').nth(2)?).filter(|_| is_sane)?, line: line.into() })
    }

    fn field(&self, index: usize) -> &str {
        self.line.split(':').nth(index).unwrap_or_default()
    }
}

impl Table {
    fn read(tree: &Tree, path: &'static str) -> io::Result<Table> {
        let bytes = match File::open(tree.resolve(path).map_err(io::Error::other)?) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
            file => file.and_then(read_small).map_err(within(path))?,
        };
        let rows = String::from_utf8_lossy(&bytes).lines().filter_map(Row::parse).collect();
        Ok(Table { path, bytes, rows, is_modified: false })
    }

    fn with_id(&self, id: u32) -> Option<&Row> {
        self.rows.iter().find(|row| row.id == id)
    }

    fn with_name(&self, name: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.field(0) == name)
    }

    /// Adds a line for `id` unless it has one. `rest` is what follows the number.
    fn ensure(&mut self, id: u32, name: &str, rest: &str) {
        if self.with_id(id).is_some() {
            return;
        }
        let suffix = self.with_name(name).map(|_| id.to_string()).unwrap_or_default();
        let line = format!("{name}{suffix}:x:{id}:{rest}");
        if self.bytes.last().is_some_and(|last| *last != b'\n') {
            self.bytes.push(b'\n');
        }
        self.bytes.extend(line.bytes().chain([b'\n']));
        self.rows.push(Row { line, id });
        self.is_modified = true;
    }

    fn remove_last_if(&mut self, is_it: impl Fn(&Row) -> bool) -> Option<Row> {
        let last = self.rows.last().filter(|row| is_it(row))?;
        let length = self.bytes.strip_suffix(format!("{}\n", last.line).as_bytes())?.len();
        self.bytes.truncate(length);
        self.is_modified = true;
        self.rows.pop()
    }

    fn save(&self, tree: &Tree) -> io::Result<()> {
        if !self.is_modified {
            return Ok(());
        }
        let saved = tree.apply(self.path.as_ref(), Changed::File(0o644, &mut &self.bytes[..]));
        saved.map_err(within(self.path))
    }
}
