//! The agent's rights over files: a user's for what the host asks, and root's for its own work.
//!
//! What it creates for itself belongs to the VM's user. Root's rights are the capabilities that
//! override permissions, since changing those takes one system call, and changing IDs three.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use oncevm_protocol::PRIVILEGED;
use rustix::process::Gid;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_groups,
};

use crate::accounts::Account;
use crate::sys;

/// What the kernel takes from a thread whose file system user is no longer root.
const OVERRIDES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::LINUX_IMMUTABLE)
    .union(CapabilitySet::MAC_OVERRIDE)
    .union(CapabilitySet::MKNOD);

struct State {
    all: CapabilitySets,
    /// The owner of the workspace.
    user: Rc<Account>,
    /// Whose IDs the thread has, and whether it has [`OVERRIDES`].
    current: Option<(Rc<Account>, bool)>,
}

thread_local! {
    static STATE: RefCell<Option<State>> = const { RefCell::new(None) };
}

/// Makes this the VM's user, and leaves the agent with root's rights.
pub(crate) fn set_up(user: Rc<Account>) -> io::Result<()> {
    let sets = capabilities(None)?;
    let all = CapabilitySets { effective: sets.permitted, ..sets };
    STATE.set(Some(State { all, user, current: None }));
    as_root()
}

/// It lasts until the next of these calls, so make one before each use of a path that the host chose.
pub(crate) fn as_user() -> io::Result<()> {
    switch(None, false)
}

/// `None` is the VM's user.
pub(crate) fn as_account(account: Option<&Rc<Account>>) -> io::Result<()> {
    switch(account, false)
}

pub(crate) fn as_root() -> io::Result<()> {
    switch(None, true)
}

/// Looks a user up, whoever may read the files for that.
pub(crate) fn find(named: &str) -> io::Result<Rc<Account>> {
    as_root()?;
    let account = match named.strip_prefix(PRIVILEGED) {
        Some("") => Account { is_privileged: true, ..Account::clone(&user()) },
        Some(named) => Account { is_privileged: true, ..Account::find(named)? },
        None => Account::find(named)?,
    };
    Ok(account.into())
}

/// The VM's user.
pub(crate) fn user() -> Rc<Account> {
    STATE.with_borrow(|state| state.as_ref().expect("it is set before any request").user.clone())
}

fn switch(account: Option<&Rc<Account>>, overrides: bool) -> io::Result<()> {
    STATE.with_borrow_mut(|state| {
        let Some(State { all, user, current }) = state else { return Ok(()) };
        let account = account.unwrap_or(user);
        let overrides = overrides || account.is_privileged || account.ids[0] == 0;
        // After a failure, the next call sets everything.
        let same = current.take().filter(|(it, _)| Rc::ptr_eq(it, account));
        if same.is_none() {
            set_thread_groups(&Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw)))?;
            sys::set_file_system_ids(account.ids);
        }
        if same.is_none_or(|(_, had_overrides)| had_overrides != overrides) {
            let effective = if overrides { all.effective } else { all.effective - OVERRIDES };
            set_capabilities(None, CapabilitySets { effective, ..*all })?;
        }
        *current = Some((account.clone(), overrides));
        Ok(())
    })
}
