//! A communicator's proxy thread, which makes and frees the buffers of its connections.

use crate::cuda::cudaSetDevice;
use crate::errors::{SYSTEM_ERROR, system};
use sim_core::ffi::Status;
use std::sync::mpsc::{self, Sender};
use std::thread;

type Task = Box<dyn FnOnce() + Send>;

/// The thread ends when this is dropped.
pub struct Proxy(Sender<Task>);

impl Proxy {
    /// The thread keeps its creator's name, as NCCL's do.
    pub fn start(device: i32) -> Status<Self> {
        let (sender, tasks) = mpsc::channel::<Task>();
        let serve =
            move || cudaSetDevice(device).map(|()| tasks.into_iter().for_each(|task| task()));
        thread::Builder::new().spawn(serve).map_err(system)?;
        Ok(Self(sender))
    }

    pub fn run<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> Status<T> + Send + 'static,
    ) -> Status<T> {
        let (reply, answer) = mpsc::channel();
        self.0
            .send(Box::new(move || drop(reply.send(task()))))
            .or(Err(SYSTEM_ERROR))?;
        answer.recv().or(Err(SYSTEM_ERROR))?
    }
}
