//! Steps that repeat exactly.
//!
//! Given the same requests, PyTorch's allocator gives the same addresses, so a job with fixed shapes
//! soon goes round a cycle of one step or a few. Once a lap is known, a report need only be compared
//! with the one that is expected. The ledger hears of them when it is read, many laps at a time.
//!
//! Addresses, sizes and totals are always compared. The stack is not, for a small tensor in the
//! middle of a pass: its line is inferred from the laps before, and checked in one lap of 64.

mod expected;
#[cfg(test)]
mod tests;

use gpuwatch_trace::Stage;

use super::{Ledger, Origin, TensorEvent};
use crate::hash::mix;
pub use expected::Expected;
use expected::MOST_EVENTS;

/// The longest lap.
const MOST_STEPS: usize = 32;
/// So many steps must have repeated those a lap before them, and at least a whole lap.
const LEAST_REPEATS: usize = 16;
/// The most that PyTorch's allocator calls small.
const SMALL: i64 = 1 << 20;
/// After so many comes one in which every stack is read in full.
const UNCHECKED_LAPS: u64 = 63;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Watching,
    Recording { period: usize, steps: usize },
    Following,
    Off,
}

pub struct Cycle {
    phase: Phase,
    expected: &'static Expected,
    lap: Vec<TensorEvent>,
    /// How many events of all laps the job has had. While `expected` is open, before this lap.
    played: u64,
    /// How many the ledger has heard of.
    entered: u64,
    /// Hashes of the events of the step under way, and of the latest steps, newest first.
    step: u64,
    steps: Vec<u64>,
}

/// The shortest lap that the latest steps have kept to.
fn period(steps: &[u64]) -> Option<usize> {
    (1..=MOST_STEPS).find(|&period| {
        let repeats = period.max(LEAST_REPEATS);
        (steps.get(period..period + repeats)).is_some_and(|earlier| *earlier == steps[..repeats])
    })
}

impl Cycle {
    pub fn new(expected: &'static Expected) -> Self {
        // A forked child has its parent's.
        expected.close();
        Self {
            phase: Phase::Watching,
            expected,
            lap: Vec::new(),
            played: 0,
            entered: 0,
            step: 0,
            steps: Vec::new(),
        }
    }

    /// Ends the cycle, and looks for no other.
    pub fn give_up(&mut self) {
        self.stop();
        self.phase = Phase::Off;
    }

    /// Ends the cycle. Events that were deferred are still to be entered.
    pub fn stop(&mut self) {
        self.played += self.expected.close();
        self.steps.clear();
        if self.phase != Phase::Off {
            self.phase = Phase::Watching;
        }
    }

    /// Whether the next event is in a lap that is checked.
    #[inline(always)]
    pub fn is_checking(&self) -> bool {
        let laps = || (self.entered + self.deferred()) / self.lap.len().max(1) as u64;
        self.phase == Phase::Following && laps() % (UNCHECKED_LAPS + 1) == UNCHECKED_LAPS
    }

    /// Takes an event if it is the next of the cycle. It cannot allocate or panic.
    #[inline(always)]
    pub fn defer(&mut self, event: &TensorEvent) -> bool {
        let is_next = self.phase == Phase::Following && self.advance(event);
        if is_next && !self.is_checking() {
            let place = self.place();
            self.played -= place as u64;
            self.expected.open(place as u64);
        }
        is_next
    }

    fn place(&self) -> usize {
        self.played as usize % self.lap.len().max(1)
    }

    fn advance(&mut self, event: &TensorEvent) -> bool {
        self.played += self.expected.close();
        let place = self.place();
        let is_next = self.lap.get(place).is_some_and(|next| {
            (next.report, next.origin.row()) == (event.report, event.origin.row())
                && [0, event.origin.model()].contains(&next.origin.model())
        });
        if is_next {
            self.played += 1;
        } else if self.expected.is_at(place, &event.report) {
            // Another line makes just the same tensor, so this job's lines cannot be inferred.
            self.give_up();
        } else {
            self.stop();
        }
        is_next
    }

    /// How many events the ledger has yet to hear of.
    #[inline(always)]
    pub fn deferred(&self) -> u64 {
        self.played + self.expected.place().unwrap_or(0) - self.entered
    }

    /// Enters so many deferred events. False if the ledger had no room for one.
    pub fn enter_deferred(&mut self, ledger: &mut Ledger, mut events: u64) -> bool {
        let (length, mut before, mut had_room) = (self.lap.len() as u64, Vec::new(), true);
        // One lap shows what each adds. The last gives the tensors that stay their steps.
        let skipped = events.checked_div(length).unwrap_or(0).saturating_sub(2);
        if skipped > 0 && before.try_reserve_exact(ledger.counters().count()).is_ok() {
            before.extend(ledger.counters().map(|counter| *counter));
            had_room = self.replay(ledger, length);
            for (counter, before) in ledger.counters().zip(before) {
                *counter += (*counter - before) * skipped;
            }
            self.entered += skipped * length;
            events -= (skipped + 1) * length;
        }
        had_room & self.replay(ledger, events)
    }

    fn replay(&mut self, ledger: &mut Ledger, events: u64) -> bool {
        let first = self.entered.checked_rem(self.lap.len() as u64);
        let from_first = self.lap.iter().cycle().skip(first.unwrap_or(0) as usize);
        self.entered += events;
        (from_first.take(events as usize)).fold(true, |all, event| all & ledger.enter_tensor(event))
    }

    /// Enters an event that was not deferred, after all that were. False if there was no room.
    #[inline(always)]
    pub fn enter(&mut self, ledger: &mut Ledger, event: &TensorEvent) -> bool {
        let step = ledger.steps.number;
        let had_room = ledger.enter_tensor(event);
        if ledger.steps.number != step {
            self.begin_step(ledger);
        }
        match self.phase {
            Phase::Watching | Phase::Recording { .. } => self.note(event),
            Phase::Following => self.entered += u64::from(self.advance(event)),
            Phase::Off => {}
        }
        had_room
    }

    #[inline(always)]
    fn note(&mut self, event @ TensorEvent { report, origin }: &TensorEvent) {
        let source = u64::from(origin.row().unwrap_or(0)) << 44 ^ u64::from(origin.model());
        self.step = mix(self.step ^ report.address, report.allocated ^ source);
        if self.phase == Phase::Watching {
            return;
        }
        match self.lap.len() < MOST_EVENTS && self.lap.try_reserve(1).is_ok() {
            true => self.lap.push(*event),
            false => self.stop(),
        }
    }

    fn begin_step(&mut self, ledger: &Ledger) {
        self.steps.truncate(2 * MOST_STEPS - 1);
        self.steps.insert(0, std::mem::take(&mut self.step));
        match self.phase {
            Phase::Watching => {
                if let Some(period) = period(&self.steps) {
                    self.lap.clear();
                    (self.played, self.entered) = (0, 0);
                    self.phase = Phase::Recording { period, steps: 1 };
                }
            }
            Phase::Recording { period, .. } if self.steps[0] != self.steps[period] => self.stop(),
            Phase::Recording { period, steps } if steps == period => self.follow(ledger),
            Phase::Recording { ref mut steps, .. } => *steps += 1,
            Phase::Following | Phase::Off => {}
        }
    }

    fn follow(&mut self, ledger: &Ledger) {
        let mut latest = None;
        self.expected.set(self.lap.iter().map(|event| {
            let TensorEvent { report, origin } = event;
            let Origin::Made {
                row,
                from_python,
                stack,
                ..
            } = *origin
            else {
                return (report, 0);
            };
            // A job takes another way in its own loop, so each line there is a part by itself.
            let place = ledger.place_of(row);
            let line = (place.stage == Stage::Other).then_some(row);
            let part = Some((place.stage, place.caller, line, report.tid));
            let begins_part = std::mem::replace(&mut latest, part) != part;
            let needs_stack = begins_part || from_python && report.bytes > SMALL;
            (
                report,
                if needs_stack {
                    stack ^ origin.model()
                } else {
                    0
                },
            )
        }));
        self.phase = Phase::Following;
    }
}
