//! Limits running jobs and their memory, and queues the rest fairly.
//!
//! A free slot goes to the tenant with the fewest running jobs, and among equals to the one that
//! was served longest ago. When the queue is full, the tenant with the most queued jobs loses its
//! newest.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use crate::event::Event;
use crate::scheduler::Scheduler;
use crate::{Cancel, Error, Stats};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) running: usize,
    pub(crate) memory_mib: u64,
    pub(crate) queued: usize,
    pub(crate) timeout: Duration,
}

/// One tenant's limits.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    pub(crate) running: usize,
    /// Includes its sandboxes. A single VM is allowed whatever its size.
    pub(crate) memory_mib: u64,
}

impl Allowance {
    pub(crate) const UNLIMITED: Self = Self { running: usize::MAX, memory_mib: u64::MAX };
}

pub(crate) struct Queue {
    bounds: Bounds,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: usize,
    memory_mib: u64,
    queued: usize,
    /// A logical clock for `last_served`.
    clock: u64,
    /// Only tenants that have a VM, or a running or queued job.
    tenants: HashMap<String, Tenant>,
}

#[derive(Default)]
struct Tenant {
    running: usize,
    memory_mib: u64,
    last_served: u64,
    queue: VecDeque<Arc<Waiter>>,
}

struct Waiter {
    memory_mib: u64,
    /// Kept for each job, since it depends on the job's image.
    allowance: Allowance,
    /// Set when the job is admitted or evicted.
    is_admitted: OnceLock<bool>,
    event: Event,
}

/// A place in the queue. Dropping it gives up the place, or the slot that it was granted.
struct Ticket<'a> {
    queue: &'a Arc<Queue>,
    tenant: &'a str,
    waiter: Option<Arc<Waiter>>,
}

/// Counts a job as running until it is dropped.
pub(crate) struct Slot(Arc<Queue>, String);

/// Counts a VM's memory as used until it is dropped.
pub(crate) struct Memory(Arc<Queue>, String, u64);

impl Queue {
    pub(crate) fn new(bounds: Bounds) -> Arc<Self> {
        Arc::new(Self { bounds, state: Mutex::default() })
    }

    /// Waits for a slot and memory. Returns `None` if `cancel` fires first.
    pub(crate) async fn enter(
        self: &Arc<Self>,
        scheduler: &Scheduler,
        (tenant, allowance): (&str, Allowance),
        memory_mib: u64,
        cancel: Option<&Cancel>,
    ) -> Result<Option<(Slot, Memory)>, Error> {
        if memory_mib > self.bounds.memory_mib {
            let max = self.bounds.memory_mib;
            let problem =
                format!("it needs {memory_mib} MiB of memory, but all VMs together get {max}");
            return Err(Error::invalid("image", problem));
        }
        let is_cancelled = || cancel.is_some_and(Cancel::is_cancelled);
        if is_cancelled() {
            return Ok(None);
        }
        let Some(waiter) = self.admit_or_enqueue(tenant, allowance, memory_mib)? else {
            return Ok(Some(self.permit(tenant, memory_mib)));
        };
        let mut ticket = Ticket { queue: self, tenant, waiter: Some(waiter.clone()) };
        scheduler.wait(waiter.event.fd(), self.bounds.timeout, cancel).await?;
        match ticket.leave() {
            Ok(permit) => Ok(Some(permit)),
            Err(_) if is_cancelled() => Ok(None),
            Err(reason) => Err(Error::Overloaded { reason }),
        }
    }

    /// Returns `None` if the job is admitted at once.
    fn admit_or_enqueue(
        &self,
        tenant: &str,
        allowance: Allowance,
        memory_mib: u64,
    ) -> Result<Option<Arc<Waiter>>, Error> {
        let mut state = self.state();
        if state.tenant(tenant).may_run(memory_mib, allowance)
            && state.queued == 0
            && state.has_room(&self.bounds, memory_mib)
        {
            state.charge(tenant, memory_mib);
            return Ok(None);
        }
        let event = Event::new()?;
        let waiter =
            Arc::new(Waiter { memory_mib, allowance, is_admitted: OnceLock::new(), event });
        state.tenant(tenant).queue.push_back(waiter.clone());
        state.queued += 1;
        state.dispatch(&self.bounds, tenant);
        Ok(Some(waiter))
    }

    /// The guards for what has been charged to the tenant.
    fn permit(self: &Arc<Self>, tenant: &str, memory_mib: u64) -> (Slot, Memory) {
        (Slot(self.clone(), tenant.into()), Memory(self.clone(), tenant.into(), memory_mib))
    }

    /// Leaves a quarter of the slots and of the memory to other tenants.
    pub(crate) fn default_allowance(&self) -> Allowance {
        let Bounds { running, memory_mib, .. } = self.bounds;
        Allowance {
            running: (running - running.div_ceil(4)).max(1),
            memory_mib: memory_mib - memory_mib.div_ceil(4),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let State { running, queued, memory_mib, .. } = *self.state();
        Stats {
            running,
            queued,
            memory_mib,
            max_memory_mib: self.bounds.memory_mib,
            ..Stats::default()
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }
}

impl State {
    fn tenant(&mut self, name: &str) -> &mut Tenant {
        self.clock += 1;
        let new_tenant = || Tenant { last_served: self.clock, ..Tenant::default() };
        self.tenants.entry(name.into()).or_insert_with(new_tenant)
    }

    fn has_room(&self, bounds: &Bounds, memory_mib: u64) -> bool {
        self.running < bounds.running && self.memory_mib + memory_mib <= bounds.memory_mib
    }

    fn charge(&mut self, name: &str, memory_mib: u64) {
        self.running += 1;
        self.memory_mib += memory_mib;
        let now = self.clock + 1;
        let tenant = self.tenant(name);
        (tenant.running, tenant.last_served) = (tenant.running + 1, now);
        tenant.memory_mib += memory_mib;
    }

    /// Admits the jobs that fit, and evicts one if the queue is over its limit. Among equally long
    /// queues, the tenant `newest` is evicted from.
    fn dispatch(&mut self, bounds: &Bounds, newest: &str) {
        // The next in line is never skipped, or small VMs could starve a large one.
        while let Some((name, memory_mib)) = self.next_in_line()
            && self.has_room(bounds, memory_mib)
        {
            self.charge(&name, memory_mib);
            if let Some(waiter) = self.tenant(&name).queue.pop_front() {
                waiter.wake(true);
            }
            self.queued -= 1;
        }
        if self.queued > bounds.queued {
            let tenants = self.tenants.iter_mut();
            let longest =
                tenants.max_by_key(|(name, tenant)| (tenant.queue.len(), *name == newest));
            if let Some(waiter) = longest.and_then(|(_, it)| it.queue.pop_back()) {
                waiter.wake(false);
            }
            self.queued -= 1;
        }
        self.tenants.retain(|_, it| it.running > 0 || it.memory_mib > 0 || !it.queue.is_empty());
    }

    fn next_in_line(&self) -> Option<(String, u64)> {
        let is_ready = |it: &Tenant| {
            it.queue.front().is_some_and(|job| it.may_run(job.memory_mib, job.allowance))
        };
        let waiting = self.tenants.iter().filter(|(_, it)| is_ready(it));
        let (name, tenant) = waiting.min_by_key(|(_, it)| (it.running, it.last_served))?;
        Some((name.clone(), tenant.queue.front()?.memory_mib))
    }
}

impl Tenant {
    fn may_run(&self, memory_mib: u64, allowance: Allowance) -> bool {
        let fits = memory_mib == 0
            || self.memory_mib == 0
            || self.memory_mib + memory_mib <= allowance.memory_mib;
        fits && self.running < allowance.running
    }
}

impl Waiter {
    fn wake(&self, is_admitted: bool) {
        self.is_admitted.get_or_init(|| is_admitted);
        self.event.set();
    }
}

impl Ticket<'_> {
    /// Leaves the queue. An error says why the job was not admitted.
    fn leave(&mut self) -> Result<(Slot, Memory), &'static str> {
        let waiter = self.waiter.take().ok_or("the job has left the queue")?;
        let mut state = self.queue.state();
        match waiter.is_admitted.get() {
            Some(true) => Ok(self.queue.permit(self.tenant, waiter.memory_mib)),
            Some(false) => Err("its queue is full"),
            None => {
                state.tenant(self.tenant).queue.retain(|other| !Arc::ptr_eq(other, &waiter));
                state.queued -= 1;
                state.dispatch(&self.queue.bounds, self.tenant);
                Err("the job waited too long for its turn")
            }
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let _ = self.leave();
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.running -= 1;
        state.tenant(&self.1).running -= 1;
        state.dispatch(&self.0.bounds, "");
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.memory_mib -= self.2;
        state.tenant(&self.1).memory_mib -= self.2;
        state.dispatch(&self.0.bounds, "");
    }
}

/// A first-come, first-served lock that a task can wait for without a thread.
pub(crate) struct Lock(Arc<Queue>);

impl Lock {
    pub(crate) fn new() -> Self {
        let bounds =
            Bounds { running: 1, memory_mib: 0, queued: usize::MAX, timeout: Duration::MAX };
        Self(Queue::new(bounds))
    }

    /// Returns `None` if `cancel` fires first.
    pub(crate) async fn acquire(
        &self,
        scheduler: &Scheduler,
        cancel: Option<&Cancel>,
    ) -> Result<Option<Slot>, Error> {
        let permit = self.0.enter(scheduler, ("", Allowance::UNLIMITED), 0, cancel).await?;
        Ok(permit.map(|(slot, _)| slot))
    }
}

#[cfg(test)]
mod tests;
