use std::collections::BTreeMap;

use gpuwatch_trace::{Kind, Stage};

use super::*;
use crate::ledger::{Callee, Detail, Release, RowId, Tensor, TensorReport};
use crate::stack::Place;

/// The rows: an input, a model's two layers as called from two lines, and the rest of a step.
const INPUT: RowId = 0;
const TRAINING: RowId = 1;
const EVALUATION: RowId = 3;
const BACKWARD: RowId = 5;
const OPTIMIZER: RowId = 6;
const TWIN_LAYER: RowId = 7;

fn ledger() -> Ledger {
    use Stage::*;
    let mut ledger = Ledger::default();
    let places = [
        (Other, 0),
        (Forward, 1),
        (Forward, 1),
        (Forward, 2),
        (Forward, 2),
        (Backward, 0),
        (Optimizer, 0),
        (Forward, 1),
    ];
    for (site, (stage, caller)) in (0..).zip(places) {
        let place = Place {
            stage,
            caller,
            ..Place::default()
        };
        ledger.row(Some(0), Kind::Tensor, Some(site), place);
    }
    ledger
}

/// A job's events. Its allocator gives the lowest free address.
#[derive(Default)]
struct Job {
    events: Vec<TensorEvent>,
    live: BTreeMap<u64, i64>,
    input: Option<u64>,
    gradients: Option<u64>,
    model: u32,
}

impl Job {
    fn report(&mut self, address: u64, bytes: i64, origin: Origin) {
        let allocated = self.live.values().sum::<i64>() as u64;
        let report = TensorReport {
            address,
            bytes,
            allocated,
            reserved: 1 << 30,
            gpu: 0,
            tid: 1,
        };
        self.events.push(TensorEvent { report, origin });
    }

    fn make(&mut self, row: RowId, bytes: i64) -> u64 {
        let address = (1..).find(|it| !self.live.contains_key(it)).unwrap();
        self.live.insert(address, bytes);
        let origin = Origin::Made {
            row,
            from_python: row != BACKWARD,
            stack: row + 1,
            model: self.model * u32::from([TRAINING, EVALUATION].contains(&row)),
        };
        self.report(address, bytes, origin);
        address
    }

    fn free(&mut self, addresses: impl IntoIterator<Item = u64>, how: Release) {
        for address in addresses {
            let bytes = self.live.remove(&address).unwrap();
            self.report(address, -bytes, Origin::Freed(how));
        }
    }

    /// The last input goes only once the next is there, so their addresses take turns.
    fn forward(&mut self, [first, second]: [RowId; 2], bytes: i64) -> Vec<u64> {
        let input = self.make(INPUT, bytes);
        let last = self.input.replace(input);
        self.free(last, Release::Freed);
        Vec::from_iter([first, second, second].map(|row| self.make(row, bytes)))
    }

    fn train(&mut self, second: RowId, bytes: i64, optimizes: bool) {
        let activations = self.forward([TRAINING, second], bytes);
        if self.gradients.is_none() {
            self.gradients = Some(self.make(BACKWARD, 4096));
        }
        let workspace = self.make(BACKWARD, 8 << 20);
        self.free(activations, Release::FreedByAutograd);
        self.free([workspace], Release::FreedByAutograd);
        if optimizes {
            let (temporary, gradients) = (self.make(OPTIMIZER, 4096), self.gradients.take());
            self.free(gradients.into_iter().chain([temporary]), Release::Freed);
        }
    }

    fn evaluate(&mut self, bytes: i64) {
        let activations = self.forward([EVALUATION, EVALUATION + 1], bytes);
        self.free(activations, Release::Freed);
    }
}

/// Takes events as the hook does.
struct Recorder {
    ledger: Ledger,
    cycle: Cycle,
    queue: Vec<TensorEvent>,
    without_stack: usize,
}

impl Recorder {
    fn new() -> Self {
        Self {
            ledger: ledger(),
            cycle: Cycle::new(Box::leak(Box::new(Expected::new()))),
            queue: Vec::new(),
            without_stack: 0,
        }
    }

    fn take(&mut self, event: &TensorEvent) {
        let (expected, origin) = (self.cycle.expected, event.origin);
        let stack = origin.row().map(|row| (row + 1) ^ origin.model());
        if expected.pass(&event.report, 0) {
            self.without_stack += 1;
        } else if !stack.is_some_and(|stack| expected.pass(&event.report, stack))
            && !self.cycle.defer(event)
        {
            self.queue.push(*event);
        }
        if self.queue.len() == 50 {
            self.catch_up();
        }
    }

    fn catch_up(&mut self) -> &mut Ledger {
        let (cycle, ledger) = (&mut self.cycle, &mut self.ledger);
        assert!(cycle.enter_deferred(ledger, cycle.deferred()));
        assert!(self.queue.drain(..).all(|it| cycle.enter(ledger, &it)));
        ledger
    }

    fn of(job: &Job) -> Self {
        let mut recorder = Self::new();
        job.events.iter().for_each(|event| recorder.take(event));
        recorder.catch_up();
        recorder
    }
}

/// All that a sample and a census would say.
fn figures(ledger: &mut Ledger) -> String {
    let sample = ledger.sample(0, Detail::Complete, |_| 0);
    ledger.sample_written(&sample);
    let tensors = ledger.tensors().unwrap().into_iter();
    let tensors = BTreeMap::from_iter(tensors.map(|it| (it.address, (it.site, it.birth))));
    format!("{sample:?} {tensors:?}")
}

fn fail(ledger: &mut Ledger) -> String {
    let tensor = Tensor {
        place: ledger.place_of(TRAINING),
        site: Some(TRAINING),
        gpu: 0,
        bytes: 1 << 30,
        level: ledger.tensor_level(0),
    };
    format!("{:?}", ledger.steps.raise(&tensor, Callee::default()))
}

#[test]
fn the_ledger_is_as_if_every_event_had_been_entered() {
    let (mut all, mut without_stack) = (0, 0);
    for seed in 0..40 {
        let mut job = Job::default();
        for stretch in 0..8 {
            let random = |what: u64, below: u64| mix(mix(seed, stretch), what) % below;
            let (bytes, accumulated) = (512 << random(0, 14), 1 + random(1, 4));
            for step in 0..random(2, 400) {
                job.model = 64 << (step % (1 + random(4, 3)));
                match random(3, 5) {
                    0 => job.evaluate(bytes),
                    _ => job.train(TRAINING + 1, bytes, step % accumulated == 0),
                }
            }
            job.make(INPUT, 512);
        }
        let (mut recorder, mut plain) = (Recorder::new(), ledger());
        for (turn, event) in (0..).zip(&job.events) {
            recorder.take(event);
            assert!(plain.enter_tensor(event));
            if mix(seed, turn).is_multiple_of(700) {
                let ours = figures(recorder.catch_up());
                assert_eq!(ours, figures(&mut plain), "seed {seed}, event {turn}");
            }
            if mix(turn, seed).is_multiple_of(9000) {
                recorder.cycle.stop();
                assert_eq!(fail(recorder.catch_up()), fail(&mut plain), "seed {seed}");
            }
        }
        assert_eq!(figures(recorder.catch_up()), figures(&mut plain));
        assert_eq!(fail(&mut recorder.ledger), fail(&mut plain), "seed {seed}");
        all += job.events.len();
        without_stack += recorder.without_stack;
    }
    assert!(without_stack > all / 3, "{without_stack} of {all}");
}

#[test]
fn a_report_passes_once_and_only_if_all_of_it_is_as_expected() {
    let mut job = Job::default();
    job.make(INPUT, 512);
    let (usual, expected) = (job.events[0].report, Box::new(Expected::new()));
    expected.set([(&usual, 1)].into_iter());
    assert!(!expected.pass(&usual, 1));
    expected.open(0);

    let changes: [fn(&mut TensorReport); 6] = [
        |it| it.address += 512,
        |it| it.bytes = -it.bytes,
        |it| it.allocated += 512,
        |it| it.reserved *= 2,
        |it| it.gpu += 2,
        |it| it.tid += 1,
    ];
    for change in changes {
        let mut other = usual;
        change(&mut other);
        assert!((0..8).all(|stack| !expected.pass(&other, stack)));
    }
    assert_eq!(
        [0, 1, 1].map(|stack| expected.pass(&usual, stack)),
        [false, true, false]
    );
}

#[test]
fn steps_that_accumulate_gradients_are_one_lap() {
    for accumulated in [1, 2, 4, 16] {
        let mut job = Job::default();
        (0..200).for_each(|step| job.train(TRAINING + 1, 512, step % accumulated == 0));
        let cycle = Recorder::of(&job).cycle;
        // It takes two laps or 18 steps to see the cycle, and one more lap to record it.
        let laps = cycle.entered / cycle.lap.len() as u64;
        assert!(laps * accumulated.max(2) >= 130, "{accumulated}");
    }
}

#[test]
fn a_line_that_takes_anothers_place_is_found_and_nothing_is_inferred_again() {
    for (bytes, most_misplaced) in [(SMALL, 2 * 2 * 64), (SMALL + 512, 0)] {
        let mut job = Job::default();
        for layer in [TRAINING + 1, TWIN_LAYER, TRAINING + 1, TWIN_LAYER] {
            (0..300).for_each(|_| job.train(layer, bytes, true));
        }
        let ledger = Recorder::of(&job).ledger;
        let found = ledger.rows[TWIN_LAYER as usize].totals.allocations;
        assert!((1200 - most_misplaced..=1200).contains(&found), "{found}");
    }
}

#[test]
fn lines_that_take_turns_are_never_confused() {
    let mut job = Job::default();
    for step in 0..600 {
        let layer = [TRAINING + 1, TWIN_LAYER][usize::from(step % 3 == 0)];
        job.train(layer, 512, true);
    }
    let recorder = Recorder::of(&job);
    assert!(recorder.without_stack > 0);
    let twin = &recorder.ledger.rows[TWIN_LAYER as usize];
    assert_eq!(twin.totals.allocations, 400);
}

#[test]
fn a_line_that_ran_once_is_not_taken_for_the_usual_one() {
    for once in 10..30 {
        let mut job = Job::default();
        for step in 0..100 {
            let layer = [TRAINING + 1, TWIN_LAYER][usize::from(step == once)];
            job.train(layer, 512, true);
        }
        // With nothing in the queue, the very next lap is trusted.
        let mut recorder = Recorder::new();
        for event in &job.events {
            recorder.take(event);
            recorder.catch_up();
        }
        assert!(recorder.ledger.rows[TWIN_LAYER as usize].totals.allocations <= 2);
    }
}

#[test]
fn passes_of_three_models_are_one_step_and_those_of_one_are_three() {
    let mut job = Job::default();
    for pass in 0..600 {
        job.model = if pass < 300 { 64 << (pass % 3) } else { 64 };
        job.evaluate(512);
    }
    let recorder = Recorder::of(&job);
    assert!(recorder.without_stack > 0);
    assert_eq!(recorder.ledger.steps.number, 100 + 300);
}
