//! The calls that move data. Their forms with a configuration ignore it.

use crate::communicator::Communicator;
use crate::errors::INVALID_ARGUMENT;
use crate::groups;
use crate::operations::{Operation, Pattern};
use crate::reductions::{DataType, Reduction};
use sim_core::ffi::Status;

fn enqueue(
    pattern: Pattern,
    [input, output]: [u64; 2],
    count: u64,
    data_type: u32,
    handle: u64,
    stream: u64,
) -> Status {
    use Pattern::*;
    let (communicator, data_type) = (Communicator::get(handle)?, DataType::new(data_type)?);
    if let Reduce(_, rank) | Broadcast(rank) | Gather(rank) | Send(rank) | Receive(rank) = pattern
        && rank >= communicator.peers.count
    {
        return Err(INVALID_ARGUMENT);
    }
    let bytes = count.saturating_mul(data_type.bytes() as u64);
    groups::join(|group| {
        group.operations.push(Operation {
            communicator,
            stream,
            pattern,
            input,
            output,
            data_type,
            bytes,
        })
    })
}

api! {
    fn ncclAllReduce | ncclAllReduceConfig(input: u64, output: u64, count: u64, kind: u32, how: u32, handle: u64, stream: u64) {
        enqueue(Pattern::AllReduce(Reduction::new(how)?), [input, output], count, kind, handle, stream)
    }

    fn ncclReduce | ncclReduceConfig(input: u64, output: u64, count: u64, kind: u32, how: u32, root: u32, handle: u64, stream: u64) {
        enqueue(Pattern::Reduce(Reduction::new(how)?, root as usize), [input, output], count, kind, handle, stream)
    }

    fn ncclReduceScatter | ncclReduceScatterConfig(input: u64, output: u64, count: u64, kind: u32, how: u32, handle: u64, stream: u64) {
        enqueue(Pattern::ReduceScatter(Reduction::new(how)?), [input, output], count, kind, handle, stream)
    }

    fn ncclAllGather | ncclAllGatherConfig(input: u64, output: u64, count: u64, kind: u32, handle: u64, stream: u64) {
        enqueue(Pattern::AllGather, [input, output], count, kind, handle, stream)
    }

    fn ncclAlltoAll | ncclAlltoAllConfig(input: u64, output: u64, count: u64, kind: u32, handle: u64, stream: u64) {
        enqueue(Pattern::AllToAll, [input, output], count, kind, handle, stream)
    }

    fn ncclBroadcast | ncclBroadcastConfig(input: u64, output: u64, count: u64, kind: u32, root: u32, handle: u64, stream: u64) {
        enqueue(Pattern::Broadcast(root as usize), [input, output], count, kind, handle, stream)
    }

    fn ncclBcast(buffer: u64, count: u64, kind: u32, root: u32, handle: u64, stream: u64) {
        enqueue(Pattern::Broadcast(root as usize), [buffer, buffer], count, kind, handle, stream)
    }

    fn ncclGather | ncclGatherConfig(input: u64, output: u64, count: u64, kind: u32, root: u32, handle: u64, stream: u64) {
        enqueue(Pattern::Gather(root as usize), [input, output], count, kind, handle, stream)
    }

    fn ncclSend(input: u64, count: u64, kind: u32, peer: u32, handle: u64, stream: u64) {
        enqueue(Pattern::Send(peer as usize), [input, 0], count, kind, handle, stream)
    }

    fn ncclRecv(output: u64, count: u64, kind: u32, peer: u32, handle: u64, stream: u64) {
        enqueue(Pattern::Receive(peer as usize), [0, output], count, kind, handle, stream)
    }
}
