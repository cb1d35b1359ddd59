//! Which runs a gate covers, and the run of a baseline with which each is compared.

use std::collections::HashSet;

use gpuwatch_analysis::Run;
use gpuwatch_analysis::words::file_name;

/// A run to gate, and its counterpart in the baseline if it has one.
pub type Pair<'a> = (&'a Run, Option<&'a Run>);

fn is_among(run: &Run, others: &[Run]) -> bool {
    let ids = HashSet::<&str>::from_iter(run.traces.iter().map(|(id, _)| id.as_str()));
    let mut traces = others.iter().flat_map(|other| &other.traces);
    traces.any(|(id, _)| ids.contains(id.as_str()))
}

/// A command line without its directories, which differ between two checkouts.
fn command(run: &Run) -> Vec<&str> {
    Vec::from_iter(run.command.iter().map(|word| file_name(word)))
}

/// An interpreter's script or module, or else the program.
fn script(run: &Run) -> Vec<&str> {
    let mut words = command(run).into_iter();
    let program = words.next().unwrap_or("");
    let script = words.find(|word| program.starts_with("python") && !word.starts_with('-'));
    vec![script.unwrap_or(program)]
}

/// Pairs `runs` with jobs of the baseline. All three lists have the newest first.
pub fn pair<'a>(runs: &'a [Run], baseline: &'a [Run], chosen: Option<&'a Run>) -> Vec<Pair<'a>> {
    let new = Vec::from_iter(runs.iter().filter(|run| !is_among(run, baseline)));
    if let Some(chosen) = chosen {
        let gated = if new.is_empty() { vec![&runs[0]] } else { new };
        let other =
            |run: &Run| Some(chosen).filter(|_| !is_among(run, std::slice::from_ref(chosen)));
        return Vec::from_iter(gated.into_iter().map(|run| (run, other(run))));
    }
    if !new.is_empty() {
        return match_up(new, &Vec::from_iter(baseline));
    }
    // The baseline holds these very runs, so only what came before them counts.
    let oldest = baseline.iter().rposition(|run| is_among(run, runs));
    match &baseline[oldest.map_or(0, |place| place + 1)..] {
        [] => within(runs),
        earlier => match_up(Vec::from_iter(runs), &Vec::from_iter(earlier)),
    }
}

/// By command line, then by script, and then by order if no other choice is left.
fn match_up<'a>(runs: Vec<&'a Run>, baseline: &[&'a Run]) -> Vec<Pair<'a>> {
    let mut pairs = Vec::from_iter(runs.into_iter().map(|run| (run, None)));
    for key in [command, script] {
        let mut seen = Vec::new();
        for (run, other) in pairs.iter_mut().filter(|pair| pair.1.is_none()) {
            let own = key(run);
            let turn = seen.iter().filter(|&earlier| *earlier == own).count();
            let alike = baseline.iter().copied().filter(|it| key(it) == own);
            *other = alike.cycle().nth(turn);
            seen.push(own);
        }
    }
    let is_free = |run: &&Run| {
        pairs
            .iter()
            .all(|pair| pair.1.is_none_or(|it| it.id != run.id))
    };
    let free = Vec::from_iter(baseline.iter().copied().filter(is_free));
    let left = pairs.iter().filter(|pair| pair.1.is_none()).count();
    if pairs.len() == 1 || left == free.len() {
        let unpaired = pairs.iter_mut().filter(|pair| pair.1.is_none());
        unpaired
            .zip(free)
            .for_each(|(pair, run)| pair.1 = Some(run));
    }
    pairs
}

/// In one directory: the newest run, and the latest of each command that has run before.
fn within(runs: &[Run]) -> Vec<Pair<'_>> {
    let mut pairs = match_up(vec![&runs[0]], &Vec::from_iter(&runs[1..]));
    let mut seen = HashSet::from([command(&runs[0])]);
    seen.extend(pairs[0].1.map(command));
    for (place, run) in runs.iter().enumerate() {
        let before = runs[place + 1..]
            .iter()
            .find(|it| command(it) == command(run));
        if seen.insert(command(run)) && before.is_some() {
            pairs.push((run, before));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use gpuwatch_analysis::End;

    use super::*;

    /// Each is an id, a script and arguments. The oldest comes first here.
    fn runs(text: &str) -> Vec<Run> {
        let run = |words: &str| {
            let (id, rest) = words.split_once(' ').unwrap_or_default();
            Run {
                id: id.into(),
                command: Vec::from_iter(
                    format!("python -u /{id}/{rest}").split(' ').map(Into::into),
                ),
                traces: vec![(id.into(), End::Exited)],
                ..Run::default()
            }
        };
        Vec::from_iter(text.rsplit(", ").map(run))
    }

    #[test]
    fn each_job_meets_its_own_earlier_run() {
        let history = "1 a, 2 b, 3 a, 4 b";
        let cases = [
            ("x a, y b", history, "y-4 x-3"),
            ("x b, y a", history, "y-3 x-4"),
            ("x a", history, "x-3"),
            ("x renamed", history, "x-4"),
            ("x a 1, y a 2", "1 a 2, 2 a 1", "y-1 x-2"),
            ("x a 5, y a 6", "1 a 1, 2 a 2", "y-2 x-1"),
            ("x c, y d", "1 a, 2 b", "y-2 x-1"),
            ("x a, y new", "1 a", "y-none x-1"),
            (history, history, "4-2 3-1"),
            ("3 a", history, "3-1"),
            (history, "1 a, 2 b", "4-2 3-1"),
            ("1 a, 2 b, 3 c", "1 a, 2 b, 3 c", "3-2"),
            ("1 a", "1 a", "1-none"),
            ("1 a", history, "1-none"),
        ];
        for (now, before, expected) in cases {
            let (runs, baseline) = (runs(now), runs(before));
            let name =
                |(run, other): Pair| format!("{}-{}", run.id, other.map_or("none", |it| &it.id));
            let found = Vec::from_iter(pair(&runs, &baseline, None).into_iter().map(name));
            assert_eq!(found.join(" "), expected, "{now} against {before}");
        }
    }
}
