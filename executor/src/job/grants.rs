//! Which grants a job gets, and the threads that bring its guest's connections to their gateway.

use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;
use std::time::Duration;

use oncevm_grants::{Broker, Gateway, Grant, Holder, MAX_CONNECTIONS, PORT};
use oncevm_image::Recipe;
use oncevm_protocol::Request;

use crate::admission::shares::Shares;
use crate::admission::tenants::Tenants;
use crate::error::{Context, Error};
use crate::guest::{Acceptor, Incoming, Session};
use crate::{Job, lock};

/// How often a connection that waits for its tenant's share asks again.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The gateway of one VM. Dropping it ends the guest's connections to servers.
pub(crate) struct Access(Endpoint);

/// A gateway, and whose share its connections come from.
#[derive(Clone)]
pub(crate) struct Endpoint {
    gateway: Arc<Gateway>,
    connections: Arc<Shares>,
    tenant: String,
}

/// An executor's grants, and the tenants' shares of connections to them.
pub(crate) struct Grants {
    broker: Mutex<Arc<Broker>>,
    /// Taken before `broker`, so that no new gateway misses a change.
    gateways: Mutex<Vec<Weak<Gateway>>>,
    connections: Arc<Shares>,
    tenants: Tenants,
}

impl Grants {
    pub(crate) fn new(broker: Broker, max_connections: usize, tenants: &Tenants) -> Self {
        Self {
            broker: Mutex::new(broker.into()),
            gateways: Mutex::default(),
            connections: Shares::new(max_connections, tenants.count()),
            tenants: tenants.clone(),
        }
    }

    /// Applies these definitions, and the tenants' present quotas, to running VMs too.
    pub(crate) fn redefine(&self, Broker { grants, proxy, .. }: Broker) {
        let (gateways, mut broker) = (lock(&self.gateways), lock(&self.broker));
        let (network, recorder) = (broker.network.clone(), broker.recorder.clone());
        *broker = Arc::new(Broker { grants, network, proxy, recorder });
        for gateway in gateways.iter().filter_map(Weak::upgrade) {
            gateway.redefine(&broker, |tenant, name| self.tenants.may_have_grant(tenant, name));
        }
        self.connections.set_tenants(self.tenants.count());
    }

    fn allowed<'a>(&self, broker: &'a Broker, tenant: &str, name: &str) -> Option<&'a Grant> {
        broker.grants.get(name).filter(|_| self.tenants.may_have_grant(tenant, name))
    }

    pub(crate) fn is_allowed(&self, tenant: &str, name: &str) -> bool {
        self.allowed(&lock(&self.broker), tenant, name).is_some()
    }

    /// Checks the job's grants, and adds the variables that tell its programs of them.
    pub(crate) fn admit(&self, job: &mut Job, recipe: &Recipe) -> Result<(), Error> {
        let broker = lock(&self.broker).clone();
        for name in &mut job.grants {
            name.make_ascii_lowercase();
        }
        job.grants.sort();
        job.grants.dedup();
        let mut has_egress = false;
        for name in &job.grants {
            let name_only: String = name.chars().take(64).collect();
            // The message must not reveal whether another tenant has one of that name.
            let problem = match self.allowed(&broker, &job.tenant, name) {
                None if job.tenant.is_empty() => format!("there is none named {name_only:?}"),
                None => format!("this tenant has none named {name_only:?}"),
                Some(grant) if grant.kind() == "egress" => {
                    has_egress = true;
                    continue;
                }
                Some(_) if recipe.grants.egress_only => {
                    format!("image {} takes only egress, which {name} is not", recipe.name)
                }
                Some(_) => continue,
            };
            broker.refuse(&job.tenant, &name_only, &problem);
            return Err(Error::invalid("grants", problem));
        }
        let of_image = recipe.grants.egress_env.iter().filter(|_| has_egress);
        let of_image = of_image.map(|(name, value)| (name.clone(), value.clone()));
        for (name, value) in broker.environment(&job.grants).into_iter().chain(of_image) {
            job.env.entry(name).or_insert(value);
        }
        Ok(())
    }

    /// A text that changes with the hosts that these grants reach.
    pub(crate) fn describe(&self, names: &[String]) -> String {
        lock(&self.broker).describe(names)
    }

    /// `None` without grants.
    pub(crate) fn access(
        &self,
        tenant: &str,
        grants: &[String],
        identify: impl FnOnce(&mut Holder),
    ) -> Option<Access> {
        (!grants.is_empty()).then(|| {
            let mut holder = Holder::default();
            holder.tenant = tenant.into();
            identify(&mut holder);
            let (mut gateways, broker) = (lock(&self.gateways), lock(&self.broker));
            let gateway = broker.gateway(holder, grants);
            // The tenant may have lost one since the job was admitted.
            gateway.redefine(&broker, |tenant, name| self.tenants.may_have_grant(tenant, name));
            gateways.retain(|it| it.strong_count() > 0);
            gateways.push(Arc::downgrade(&gateway));
            Access(Endpoint {
                gateway,
                connections: self.connections.clone(),
                tenant: tenant.into(),
            })
        })
    }
}

impl Access {
    pub(crate) fn gateway(&self) -> Endpoint {
        self.0.clone()
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        self.0.gateway.close();
    }
}

impl Endpoint {
    /// Gives up all grants but these.
    pub(crate) fn keep_only(&self, names: &[String], session: &Session) {
        self.gateway.keep_only(names);
        self.listen(session);
        session.flush();
    }

    /// Tells the guest what it has, with the session's next flush.
    fn listen(&self, session: &Session) {
        session.queue(Request::Listen { port: PORT, egress: self.gateway.egress() });
    }
}

/// Serves the guest's connections from the session's next flush to its end. It must have a thread.
pub(crate) fn serve(session: &Arc<Session>, endpoint: Endpoint) -> Result<(), Error> {
    endpoint.listen(session);
    let Endpoint { gateway, connections, tenant } = endpoint;
    let spawner = || thread::Builder::new().name("oncevm-gateway".into());
    // If the session has ended, whoever uses it next finds out why.
    let mut acceptor = match Acceptor::new(session) {
        Err(Error::SandboxEnded { .. }) => return Ok(()),
        acceptor => acceptor?,
    };
    let accept = move || {
        let (mut open, (done, finished)) = (0, mpsc::channel());
        while let Ok(incoming) = acceptor.accept() {
            // A VM's only connection takes no share, so that every VM can make progress.
            let mut share = None;
            open -= finished.try_iter().count();
            while open > 0 && share.is_none() {
                share = connections.take(&tenant);
                if share.is_none() && finished.recv_timeout(RETRY_INTERVAL).is_ok() {
                    open -= 1;
                }
            }
            let (gateway, guard) = (gateway.clone(), Finished(done.clone()));
            // Without a thread, the connection is dropped.
            let _ = spawner().spawn(move || {
                let _held = (share, guard);
                handle(&gateway, incoming);
            });
            open = open + 1 - finished.try_iter().count();
            if open == MAX_CONNECTIONS {
                open -= finished.iter().take(1).count();
            }
        }
    };
    spawner().spawn(accept).map(drop).context("start a thread")
}

fn handle(gateway: &Arc<Gateway>, incoming: Incoming) {
    match incoming {
        Incoming::Request(tunnel) => gateway.serve(&tunnel),
        Incoming::Connection(target, tunnel) => {
            gateway.connect(&target, &tunnel, || tunnel.admit())
        }
        Incoming::Lookup(name, lookup) if gateway.look_up(&name) => lookup.admit(),
        Incoming::Lookup(..) => {}
    }
}

/// Says when a connection is over, even after a panic.
struct Finished(mpsc::Sender<()>);

impl Drop for Finished {
    fn drop(&mut self) {
        let _ = self.0.send(());
    }
}
