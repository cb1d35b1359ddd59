//! Takes one census within a pause, stage by stage, and answers with the trace's line.

use gpuwatch_trace::{Census, CensusHolder, CensusProblem, HolderState};

use super::blocks::Blocks;
use super::budget::Budget;
use super::calls::Calls;
use super::heap::Search;
use super::holders::{HolderId, Step, spell};
use super::program::Program;
use super::python::Pause;
use super::roots::Roots;
use super::rows;
use super::stores::Stores;
use super::torch::Torch;
use super::walk::{Scene, Walk};
use crate::stack::installed::Installed;
use crate::sys::MILLISECOND;

/// The time for each stage, counted from when the job stopped. What one leaves goes to the next.
const FOR_VARIABLES: u64 = 900 * MILLISECOND;
const FOR_THE_REST: u64 = 400 * MILLISECOND;
const FOR_LINES: u64 = 150 * MILLISECOND;
const MOST_HOLDERS: usize = 200;
/// The lines that store into a holder are sought for so many, and so many are told.
const MOST_WITH_LINES: usize = 8;
const MOST_LINES: usize = 8;

#[derive(Clone, Copy)]
pub struct Occasion {
    /// When the job stopped, on the boot clock.
    pub stopped: u64,
    /// The `PyThreadState` of the thread that waits, or 0.
    pub paused: usize,
    /// That thread is the only one that can be running a backward pass.
    pub backward_is_paused: bool,
    pub at_peak: bool,
}

pub fn take<'p>(
    pause: &'p Pause,
    installed: &'p Installed,
    blocks: Blocks<'p>,
    occasion: Occasion,
) -> Result<Census, CensusProblem> {
    let torch = Torch::find(pause).ok_or(CensusProblem::UnknownPytorch)?;
    let threads = pause.threads(occasion.paused);
    let program = Program::new(pause, installed, torch.folder, &threads);
    let threads = Vec::from_iter(
        threads
            .into_iter()
            .map(|it| Calls::new(it, occasion.paused, torch.folder)),
    );
    let in_backward = threads.iter().any(|thread| thread.in_backward);
    let (budget, reads_autograd) = (
        Budget::until(occasion.stopped + FOR_VARIABLES),
        occasion.backward_is_paused || !in_backward,
    );
    budget.require(reads_autograd && torch.reads_graphs() && blocks.passed_over.is_empty());
    let scene = Scene {
        pause,
        torch: &torch,
        program: &program,
        budget: &budget,
        reads_autograd,
    };
    let mut walk = Walk::new(scene, blocks);

    let mut roots = Roots::new(&mut walk, &threads);
    let running = Vec::from_iter(threads.iter().zip(roots.walk_what_is_in_use()));
    budget.extend(FOR_THE_REST);
    roots.walk_what_is_stale();
    let variables_complete = budget.is_complete();
    let paused = running.iter().copied().find(|it| it.0.is_paused);
    Search {
        walk: &mut walk,
        paused,
        in_backward,
    }
    .run(occasion.at_peak);
    if let Some(&(_, holder)) = running.iter().find(|it| it.0.in_backward) {
        walk.blocks.claim_autograds(holder);
    }
    let complete = budget.is_complete();

    budget.extend(FOR_LINES);
    let (ids, holders): (Vec<_>, _) = holders(&walk, &threads).into_iter().unzip();
    let (rows, groups) = rows::sum(&walk.blocks, &ids);
    Ok(Census {
        complete,
        variables_complete,
        objects: (walk.names.count() + walk.graphs.seen.len()) as u64,
        holders,
        modules: walk.models.describe(&program.reader),
        rows,
        groups,
        forward: paused
            .filter(|_| !in_backward)
            .and_then(|it| walk.forward_pass(it.0)),
        training: Some(walk.training(&threads)),
        ..Census::default()
    })
}

fn holders<'p>(walk: &Walk<'p>, threads: &[Calls<'p>]) -> Vec<(HolderId, CensusHolder)> {
    let Scene {
        program, budget, ..
    } = walk.scene;
    let search = Stores { program, budget };
    let working = threads
        .iter()
        .filter(|thread| thread.is_paused || thread.in_backward);
    let at_rest = walk.at_rest(&Vec::from_iter(working.flat_map(Calls::running_values)));
    let describe = |(place, (id, bytes, sliced)): (usize, (HolderId, u64, u64))| {
        let holder = &walk.names.holders[id];
        let package = holder.scope.filter(|&scope| !program.is_users(scope));
        // Only the user's own variables are at rest. A container of many has the one in use too.
        let can_rest =
            package.is_none() && holder.is_plain() && !holder.path.contains(&Step::AnyItem);
        let is_large = place < MOST_WITH_LINES && bytes >= walk.blocks.total / 100;
        let is_model = holder.models > 0
            && holder.state == HolderState::Held
            && walk.names.holders.collection(id).is_none();
        // A package's variable can lead to an object of the user's, such as a LightningModule.
        let is_own = package.is_none() || holder.owner.is_some_and(|it| program.is_users_class(it));
        let is_stored = is_large && is_own && !(is_model && holder.cycle.is_empty());
        let mut lines = if is_stored {
            search.stores(holder)
        } else {
            Vec::new()
        };
        let backward = is_stored
            .then(|| search.backward_on(holder, &lines))
            .flatten();
        lines.sort_by_key(|line| (line.0.file(), line.1));
        lines.dedup_by_key(|line| (line.0.file(), line.1));
        let described = CensusHolder {
            path: spell(&holder.path),
            through: holder.through,
            state: at_rest
                .get(&id)
                .copied()
                .filter(|_| can_rest)
                .unwrap_or(holder.state),
            stores: lines
                .iter()
                .take(MOST_LINES)
                .map(|line| line.0.at(line.1))
                .collect(),
            package: package.map(|scope| scope.at(scope.first_line())),
            cycle: holder.cycle.iter().map(|&class| class.into()).collect(),
            link: holder.link.map(Into::into),
            models: holder.models,
            scalar: holder.scalar,
            direct: holder.direct,
            backward: backward.map(|line| line.0.at(line.1)),
            sliced: is_large && sliced > bytes / 2,
        };
        (id, described)
    };
    walk.blocks
        .by_holder()
        .into_iter()
        .take(MOST_HOLDERS)
        .enumerate()
        .map(describe)
        .collect()
}
