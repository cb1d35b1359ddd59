//! The backend API, through which convolutions and attention go: the caller describes a graph of
//! operations, asks which engines suit it, and makes a plan with one whose workspace it can afford.

use crate::descriptors::{Descriptor, Descriptors, with_descriptors};
use crate::{BAD_PARAM, handle};
use sim_core::ffi::{In, Out, Status};
use std::sync::Arc;

const ENGINE: i32 = 2;
const CONVOLUTIONS: std::ops::RangeInclusive<i32> = 10..=12;

const HEURISTIC_GRAPH: i32 = 201;
const HEURISTIC_RESULTS: i32 = 202;
const CONFIG_ENGINE: i32 = 300;
const CONFIG_WORKSPACE: i32 = 303;
const CONFIG_SHARED_MEMORY: i32 = 304;
const PLAN_CONFIG: i32 = 401;
const PLAN_WORKSPACE: i32 = 402;
const GRAPH_OPERATIONS: i32 = 801;
const GRAPH_ENGINE_COUNT: i32 = 802;
const ENGINE_GRAPH: i32 = 1300;
const ENGINE_INDEX: i32 = 1301;

const TYPE_DESCRIPTOR: i32 = 15;

/// The workspace of each engine that suits a graph, in the order that the heuristics give.
///
/// A convolution's first engine copies its tensors into another layout, its second transforms
/// them, and its last works in place. Attention, and anything else, keeps a few sums for each row.
fn workspaces(graph: &Descriptor) -> Vec<u64> {
    let mut operations = graph.parts.get(&GRAPH_OPERATIONS).into_iter().flatten();
    match operations.find(|operation| CONVOLUTIONS.contains(&operation.kind)) {
        Some(convolution) => [1, 4, 0]
            .map(|times| convolution.tensor_bytes() * times)
            .into(),
        None => vec![graph.tensor_bytes() / 16],
    }
}

fn workspace(config: &Descriptor) -> Status<u64> {
    let engine = config.part(CONFIG_ENGINE)?;
    let index = engine.first(ENGINE_INDEX).ok_or(BAD_PARAM)?;
    workspaces(engine.part(ENGINE_GRAPH)?)
        .get(index as usize)
        .copied()
        .ok_or(BAD_PARAM)
}

/// The size of one element of an attribute's type.
fn element_bytes(kind: i32) -> usize {
    match kind {
        2 | 24 => 1,                          // boolean, character
        0 | 3 | 5 | 6 | TYPE_DESCRIPTOR => 8, // handle, int64, double, pointer
        _ => 4,
    }
}

/// An attribute that is itself descriptors, which the caller has made for the answer to fill.
fn parts(descriptor: &Descriptor, attribute: i32) -> Status<Vec<Descriptor>> {
    if attribute != HEURISTIC_RESULTS {
        let set = descriptor.parts.get(&attribute).into_iter().flatten();
        return Ok(set.map(|part| Descriptor::clone(part)).collect());
    }
    let graph = Arc::new(descriptor.part(HEURISTIC_GRAPH)?.clone());
    let config = |index| {
        let mut engine = Descriptor::new(ENGINE);
        engine.set(ENGINE_INDEX, vec![index as u64]);
        engine.parts.insert(ENGINE_GRAPH, vec![Arc::clone(&graph)]);
        let mut config = Descriptor::new(ENGINE + 1);
        config.parts.insert(CONFIG_ENGINE, vec![Arc::new(engine)]);
        config
    };
    Ok((0..workspaces(&graph).len()).map(config).collect())
}

fn values(descriptor: &Descriptor, attribute: i32) -> Status<Vec<u64>> {
    Ok(match attribute {
        CONFIG_WORKSPACE => vec![workspace(descriptor)?],
        CONFIG_SHARED_MEMORY => vec![0],
        PLAN_WORKSPACE => vec![workspace(descriptor.part(PLAN_CONFIG)?)?],
        GRAPH_ENGINE_COUNT => vec![workspaces(descriptor).len() as u64],
        _ => descriptor.values(attribute).to_vec(),
    })
}

/// Stores as many elements as there is `room` for, and returns how many there are.
fn get(
    all: &mut Descriptors,
    handle: u64,
    attribute: i32,
    kind: i32,
    room: usize,
    out: Out<u64>,
) -> Status<usize> {
    if kind == TYPE_DESCRIPTOR {
        let parts = parts(all.get(handle)?, attribute)?;
        for (index, part) in parts.iter().take(room).enumerate() {
            *all.get_mut(out.get_at(index)?)? = part.clone();
        }
        return Ok(parts.len());
    }
    let values = values(all.get(handle)?, attribute)?;
    for (index, &value) in values.iter().take(room).enumerate() {
        match element_bytes(kind) {
            1 => out.cast().set_at(index, value as u8),
            4 => out.cast().set_at(index, value as u32),
            _ => out.set_at(index, value),
        }?;
    }
    Ok(values.len())
}

api! {
    fn cudnnBackendCreateDescriptor(kind: i32, out: Out<u64>) {
        with_descriptors(|all| out.set(all.insert(Descriptor::new(kind))))
    }

    fn cudnnBackendDestroyDescriptor(handle: u64) {
        with_descriptors(|all| all.remove(handle))
    }

    fn cudnnBackendFinalize(handle: u64) {
        with_descriptors(|all| all.get(handle).map(drop))
    }

    fn cudnnBackendSetAttribute(handle: u64, attribute: i32, kind: i32, count: usize, elements: In<u64>) {
        let element = |index| match element_bytes(kind) {
            1 => elements.cast::<u8>().get_at(index).map(u64::from),
            4 => elements.cast::<u32>().get_at(index).map(u64::from),
            _ => elements.get_at(index),
        };
        let values: Vec<u64> = (0..count).map(element).collect::<Status<_>>()?;
        with_descriptors(|all| {
            if kind == TYPE_DESCRIPTOR {
                let parts = values.iter().map(|&part| all.get(part).cloned().map(Arc::new));
                let parts = parts.collect::<Status<_>>()?;
                all.get_mut(handle)?.parts.insert(attribute, parts);
            } else {
                all.get_mut(handle)?.set(attribute, values);
            }
            Ok(())
        })
    }

    /// With no room, it only counts the elements.
    fn cudnnBackendGetAttribute(handle: u64, attribute: i32, kind: i32, room: usize, count: Out<usize>, out: Out<u64>) {
        let room = if out.is_null() { 0 } else { room };
        let there = with_descriptors(|all| get(all, handle, attribute, kind, room, out))?;
        count.set_optional(if room == 0 { there } else { there.min(room) });
        Ok(())
    }

    fn cudnnBackendExecute(handle: u64) {
        handle::launch(handle)
    }
}
