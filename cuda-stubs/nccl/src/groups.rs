//! Groups. Every call joins the thread's group, and nothing happens until the outermost one ends.

use crate::communicator::{Communicator, Route};
use crate::cuda::{cudaSetDevice, launch, with_device};
use crate::errors::{INVALID_USAGE, SYSTEM_ERROR};
use crate::lock;
use crate::operations::Operation;
use sim_core::ffi::Status;
use std::cell::RefCell;
use std::sync::Arc;
use std::thread;

#[derive(Default)]
pub struct Group {
    depth: usize,
    /// Communicators that are yet to be set up.
    pub new: Vec<Arc<Communicator>>,
    pub operations: Vec<Operation>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// Does a job for each communicator. One runs on the caller's thread; several must run at once.
fn for_each<T: Sync>(
    jobs: &[(&Communicator, T)],
    work: impl Fn(&Communicator, &T) -> Status + Sync,
) -> Status {
    if let [(only, job)] = jobs
        && !only.settings.set_up_thread
    {
        return with_device(only.device, || work(only, job));
    }
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (jobs.iter())
            .map(|(communicator, job)| {
                scope.spawn(move || {
                    let outcome =
                        cudaSetDevice(communicator.device).and_then(|()| work(communicator, job));
                    // The others may be waiting for this one.
                    outcome.inspect_err(|_| jobs.iter().for_each(|job| job.0.peers.abort()))
                })
            })
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().or(Err(SYSTEM_ERROR))?)
    })
}

impl Group {
    fn run(self) -> Status {
        let new: Vec<_> = self
            .new
            .iter()
            .map(|communicator| (&**communicator, ()))
            .collect();
        for_each(&new, |communicator, ()| communicator.set_up())?;

        // Each communicator's first operation, and the routes that it lacks.
        let mut used: Vec<(&Operation, Vec<Route>)> = Vec::new();
        for operation in &self.operations {
            let same = |(first, _): &(&Operation, _)| {
                Arc::ptr_eq(&first.communicator, &operation.communicator)
            };
            let place = used.iter().position(same).unwrap_or_else(|| {
                used.push((operation, Vec::new()));
                used.len() - 1
            });
            let (connected, lacking) =
                (lock(&operation.communicator.connected), &mut used[place].1);
            for route in operation.routes()? {
                if !connected.contains(&route) && !lacking.contains(&route) {
                    lacking.push(route);
                }
            }
        }
        let unconnected = used.iter().filter(|(_, routes)| !routes.is_empty());
        let unconnected: Vec<_> = unconnected
            .map(|(first, routes)| (&*first.communicator, routes))
            .collect();
        for_each(&unconnected, |communicator, routes| {
            communicator.connect(routes)
        })?;

        for (first, _) in &used {
            with_device(first.communicator.device, || launch(first.stream))?;
        }
        self.operations.iter().try_for_each(Operation::send)?;
        self.operations.iter().try_for_each(Operation::receive)
    }
}

/// Adds to the thread's group, which is this call alone if none is open.
pub fn join(add: impl FnOnce(&mut Group)) -> Status {
    let ended = GROUP.with_borrow_mut(|group| {
        add(group);
        (group.depth == 0).then(|| std::mem::take(group))
    });
    ended.map_or(Ok(()), Group::run)
}

api! {
    fn ncclGroupStart() {
        join(|group| group.depth += 1)
    }

    fn ncclGroupEnd() {
        let depth = GROUP.with_borrow(|group| group.depth).checked_sub(1).ok_or(INVALID_USAGE)?;
        join(|group| group.depth = depth)
    }
}
