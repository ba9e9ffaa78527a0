//! Fits the service's limits to its file descriptors, so that it rejects load before they run out.

use anyhow::{Result, ensure};
use oncevm_executor::Builder;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::Config;
use crate::util::set;

const DEFAULT_CONNECTIONS: usize = 1024;

// The descriptors that each kind of resource needs.

/// The runtime, logs, exporters, builds and VMs that are being destroyed.
const FIXED: usize = 128;
/// A pool's snapshot, disks, leases and launcher.
const PER_POOL: usize = 8;
/// A channel, a control socket and a pidfd.
const PER_WAITING_VM: usize = 3;
/// Those of a waiting VM, as many while it starts, and the eventfds of its session.
const PER_RUNNING_VM: usize = 12;
/// The same, and the snapshots of the two batches that may be open for each.
const PER_RUNNING_JOB: usize = PER_RUNNING_VM + 2 * PER_POOL;
/// Those of a running VM, and the checkpoint or saved sandbox that it came from.
const PER_SANDBOX: usize = 20;
/// The socket twice, and three eventfds for its request.
const PER_CONNECTION: usize = 5;
/// The eventfds of a tunnel and of its pending requests.
const PER_PORT_CONNECTION: usize = 4;
/// A tunnel, a server's socket twice, and a resolver's or a secret's file.
const PER_GRANT_CONNECTION: usize = 6;

/// The maximum number of each resource.
#[derive(Debug)]
pub(crate) struct Capacity {
    pub(crate) connections: usize,
    pub(crate) port_connections: usize,
    running: usize,
    sandboxes: usize,
    /// `None` if it did not have to be lowered.
    tenant_snapshots: Option<usize>,
    grant_connections: usize,
    /// Lists the limits that were lowered, if any.
    pub(crate) warning: Option<String>,
}

struct Demand {
    name: &'static str,
    count: usize,
    descriptors_each: usize,
    /// A configured limit is never lowered.
    is_configured: bool,
}

/// Raises the soft limit on descriptors to the hard limit, and returns it.
pub(crate) fn raise_descriptor_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX)
}

impl Capacity {
    pub(crate) fn within(limit: usize, config: &Config, builder: &Builder) -> Result<Self> {
        let mut demands = demands(config, builder);
        let configured = demands.iter().filter(|it| it.is_configured).map(Demand::descriptors);
        let pools = config.pool_sizes().map(|size| size.saturating_mul(PER_WAITING_VM));
        // The demand for tenants' snapshots assumes the default pool size, so add any excess.
        let tenant_pools = demands[2].count;
        let copies = config.separate_tenants().min(tenant_pools).saturating_mul(PER_WAITING_VM);
        let excess = (config.pools.values())
            .map(|size| size.saturating_sub(config.warm_on_use()).saturating_mul(copies));
        let fixed = (pools.map(|vms| vms.saturating_add(PER_POOL)).chain(excess).chain(configured))
            .fold(FIXED, usize::saturating_add);
        let mut adjustable: Vec<_> =
            demands.iter_mut().filter(|it| !it.is_configured && it.count > 0).collect();

        // Enough for two of each, so that two tenants can be served.
        let max_each = adjustable.iter().map(|it| it.descriptors_each).max().unwrap_or(0);
        let needed = fixed.saturating_add(2 * max_each * (adjustable.len() + 1));
        ensure!(
            limit >= needed,
            "this configuration needs {needed} file descriptors, and the limit is {limit}. \
             Raise it (ulimit -n, or LimitNOFILE), or lower the pools and the max_* settings"
        );
        let (mut left, mut lowered) = (limit - fixed, Vec::new());
        for index in 0..adjustable.len() {
            let later = adjustable[index + 1..].iter().map(|it| it.descriptors());
            let spare = left.saturating_sub(later.fold(0, usize::saturating_add));
            // Each gets an equal part (the last gets two), or all that later ones do not need.
            let available = spare.max(left / (adjustable.len() - index + 1));
            let demand = &mut adjustable[index];
            if demand.descriptors() > available {
                demand.count = available / demand.descriptors_each;
                lowered.push(format!("{} {}", demand.count, demand.name));
            }
            left -= demand.descriptors();
        }
        let warning = (!lowered.is_empty()).then(|| {
            format!("{limit} file descriptors (ulimit -n) allow only {}", lowered.join(", "))
        });
        let [running, sandboxes, snapshots, grant_connections, port_connections, connections] =
            demands.map(|it| it.count);
        Ok(Self {
            connections,
            port_connections,
            running,
            sandboxes,
            tenant_snapshots: (snapshots < tenant_pools).then_some(snapshots),
            grant_connections,
            warning,
        })
    }

    pub(crate) fn apply_to(&self, builder: Builder) -> Builder {
        let builder = set(builder, self.tenant_snapshots, Builder::max_tenant_snapshots);
        // A service with no grants keeps the usual number, since a reload may add some.
        let grant_connections = Some(self.grant_connections).filter(|count| *count > 0);
        let builder = set(builder, grant_connections, Builder::max_grant_connections);
        builder.max_running(self.running).max_sandboxes(self.sandboxes)
    }
}

fn demands(config: &Config, builder: &Builder) -> [Demand; 6] {
    let [running, sandboxes, snapshots, grant_connections] = builder.counts();
    let connections = config.http.max_connections.map_or(DEFAULT_CONNECTIONS, usize::from);
    let (configured, has_grants) = (&config.executor, config.has_grants());
    // A VM's first grant connection does not count in `max_grant_connections`.
    let gateway = if has_grants { PER_GRANT_CONNECTION } else { 0 };
    [
        ("running jobs", running, PER_RUNNING_JOB + gateway, configured.max_running.is_some()),
        ("sandboxes", sandboxes, PER_SANDBOX + gateway, configured.max_sandboxes.is_some()),
        (
            "tenants' snapshots",
            snapshots.min(config.separate_tenants() * config.pools_per_tenant()),
            config.warm_on_use().saturating_mul(PER_WAITING_VM).saturating_add(PER_POOL),
            configured.max_tenant_snapshots.is_some(),
        ),
        (
            "grant connections",
            if has_grants { grant_connections } else { 0 },
            PER_GRANT_CONNECTION,
            configured.max_grant_connections.is_some(),
        ),
        ("port connections", connections, PER_PORT_CONNECTION, false),
        ("connections", connections, PER_CONNECTION, config.http.max_connections.is_some()),
    ]
    .map(|(name, count, descriptors_each, is_configured)| Demand {
        name,
        count,
        descriptors_each,
        is_configured,
    })
}

impl Demand {
    fn descriptors(&self) -> usize {
        self.count.saturating_mul(self.descriptors_each)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn within(limit: usize, text: &str) -> Result<Capacity> {
        let config = Config::parse(text).unwrap();
        Capacity::within(limit, &config, &config.executor_builder().unwrap())
    }

    #[test]
    fn defaults_shrink_to_fit_the_descriptors_and_settings_do_not() {
        let ample = within(1 << 20, "grants.web.egress = ['a']").unwrap();
        assert_eq!([ample.connections, ample.sandboxes, ample.grant_connections], [1024, 64, 1024]);
        assert_eq!(ample.warning, None);

        for limit in (900..9000).step_by(97) {
            let it =
                within(limit, "executor.max_sandboxes = 5\ngrants.web.egress = ['a']").unwrap();
            let counts = [it.running, it.grant_connections, it.port_connections, it.connections];
            let used = counts.iter().zip([34, 6, 4, 5]).map(|(count, each)| count * each);
            assert!(used.sum::<usize>() + 5 * 22 + FIXED <= limit, "{it:?}");
            assert!(it.sandboxes == 5 && counts.iter().all(|count| *count >= 2), "{it:?}");
            assert!(it.warning.unwrap().contains("connections"));
        }
        let error = within(1024, "http.max_connections = 1000").unwrap_err().to_string();
        assert!(error.contains("file descriptors, and the limit is 1024"), "{error}");
    }

    #[test]
    fn tenants_pools_are_counted_unless_they_share() {
        let tenants: String =
            (0..8).map(|it| format!("tenants.t{it}.token_sha256 = []\n")).collect();
        assert_eq!(within(1 << 20, &tenants).unwrap().tenant_snapshots, None);
        let lowered = within(1024, &tenants).unwrap();
        assert!(lowered.tenant_snapshots.is_some_and(|count| (2..64).contains(&count)));
        assert!(lowered.warning.unwrap().contains("tenants' snapshots"));

        let large_pools = format!("{tenants}pools.python = 64\n");
        assert!(within(1024, &large_pools).is_err());
        let sharing = within(1024, &format!("{large_pools}executor.share_snapshots = true"));
        assert_eq!(sharing.unwrap().tenant_snapshots, None);
    }
}
