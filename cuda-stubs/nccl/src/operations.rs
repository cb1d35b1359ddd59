//! What an operation needs connected, and how its data moves: in one round of messages.

use crate::communicator::{Communicator, Route};
use crate::peers::Topic;
use crate::reductions::{DataType, Reduction};
use sim_core::LARGEST_REAL_COPY;
use sim_core::ffi::Status;
use std::ops::Range;
use std::sync::Arc;

/// Ranks are a root's, or a peer's.
#[derive(Clone, Copy)]
pub enum Pattern {
    AllReduce(Reduction),
    Reduce(Reduction, usize),
    ReduceScatter(Reduction),
    AllGather,
    Broadcast(usize),
    Gather(usize),
    AllToAll,
    Send(usize),
    Receive(usize),
}

pub struct Operation {
    pub communicator: Arc<Communicator>,
    pub stream: u64,
    pub pattern: Pattern,
    pub input: u64,
    pub output: u64,
    pub data_type: DataType,
    /// The size of what one rank sends to another.
    pub bytes: u64,
}

impl Operation {
    /// The ranks that this one sends to, and those that it receives from.
    fn partners(&self) -> (Range<usize>, Range<usize>) {
        let peers = &self.communicator.peers;
        let (all, none, only) = (0..peers.count, 0..0, |rank: usize| rank..rank + 1);
        let all_if_root = |root| {
            if root == peers.rank {
                all.clone()
            } else {
                0..0
            }
        };
        match self.pattern {
            Pattern::Reduce(_, root) | Pattern::Gather(root) => (only(root), all_if_root(root)),
            Pattern::Broadcast(root) => (all_if_root(root), only(root)),
            Pattern::Send(peer) => (only(peer), none),
            Pattern::Receive(peer) => (none, only(peer)),
            _ => (all.clone(), all),
        }
    }

    fn topic(&self) -> Topic {
        match self.pattern {
            Pattern::Gather(_) | Pattern::AllToAll | Pattern::Send(_) | Pattern::Receive(_) => {
                Topic::PointToPoint
            }
            _ => Topic::Collective,
        }
    }

    /// As NCCL's tuning tends to, large sums use multicast, and small ones across nodes a tree.
    pub fn routes(&self) -> Status<Vec<Route>> {
        let communicator = &self.communicator;
        if let Topic::PointToPoint = self.topic() {
            let (to, from) = self.partners();
            return Ok(to.map(Route::To).chain(from.map(Route::From)).collect());
        }
        let one_node = communicator.neighbours().len() == communicator.peers.count;
        Ok(vec![match (self.pattern, self.is_real()) {
            (Pattern::AllReduce(_), false) if one_node && communicator.has_multicast()? => {
                Route::Multicast
            }
            (Pattern::AllReduce(_), true) if !one_node => Route::Tree,
            _ => Route::Ring,
        }])
    }

    /// A larger operation's messages are empty, and only make the ranks wait for each other.
    fn is_real(&self) -> bool {
        self.bytes <= LARGEST_REAL_COPY
    }

    pub fn send(&self) -> Status {
        let scatters = matches!(self.pattern, Pattern::ReduceScatter(_) | Pattern::AllToAll);
        for peer in self.partners().0 {
            let start = self.input + u64::from(scatters) * peer as u64 * self.bytes;
            let message = match self.is_real() && self.bytes > 0 {
                // SAFETY: device addresses are mapped in this process, and the caller vouches for the length.
                true => unsafe {
                    std::slice::from_raw_parts(start as *const u8, self.bytes as usize)
                },
                false => &[],
            };
            self.communicator.peers.send(peer, self.topic(), message)?;
        }
        Ok(())
    }

    pub fn receive(&self) -> Status {
        let message = |peer| self.communicator.peers.receive(peer, self.topic());
        let mut messages = self.partners().1.map(message).collect::<Status<Vec<_>>>()?;
        if !self.is_real() || self.bytes == 0 || messages.is_empty() {
            return Ok(());
        }
        // Ranks that disagree on the size get garbage, and write no more than they asked for.
        messages
            .iter_mut()
            .for_each(|message| message.resize(self.bytes as usize, 0));
        let result = match self.pattern {
            Pattern::AllReduce(how) | Pattern::Reduce(how, _) | Pattern::ReduceScatter(how) => {
                how.apply(self.data_type, &messages)
            }
            _ => messages.concat(),
        };
        // SAFETY: as for sending.
        unsafe { std::ptr::copy(result.as_ptr(), self.output as *mut u8, result.len()) };
        Ok(())
    }
}
