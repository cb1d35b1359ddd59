//! Chooses the values to try. Memory is nearly linear in a batch's size, so lines lead the way.

use std::ops::RangeInclusive;

/// The host must be able to build the batch of the one run that has no limit.
const FARTHEST: u64 = 512;
/// After this many trials the lines have been wrong too often, and every other trial halves.
const GUESSES: usize = 7;

/// What a trial showed.
#[derive(Clone, Copy)]
pub struct Point {
    pub value: u64,
    /// With the margin. `None` for a run that had no limit, and so does not show that it fits.
    pub fits: Option<bool>,
    /// `None` if the run did not complete.
    pub need: Option<u64>,
}

/// The next value, and whether to run it without a limit. `None` once the answer has been tried,
/// and so has the value after it. `room` is the card's size less the margin.
pub fn next(range: &RangeInclusive<u64>, room: u64, points: &[Point]) -> Option<(u64, bool)> {
    let (low, high) = (*range.start(), *range.end());
    if points.is_empty() {
        return Some((low, false));
    }
    let those = |fits| points.iter().filter(move |point| point.fits == Some(fits));
    let best = those(true).map(|point| point.value).max()?;
    let failed = those(false)
        .filter(|point| point.value > best)
        .min_by_key(|point| point.value);
    let last = failed.map_or(high, |point| point.value - 1);
    if best == last {
        return None;
    }
    if points.len() == 1 {
        return Some((last.min(low.max(1).saturating_mul(FARTHEST)), true));
    }
    let halfway = best + (last - best).div_ceil(2).min(best.max(1) * 8);
    let guess = crossing(points, best, room);
    let guess = guess.filter(|_| points.len() < GUESSES || points.len() % 2 == 1);
    Some((
        guess.map_or(halfway, |guess| guess.clamp(best + 1, last)),
        false,
    ))
}

/// Where the line through the best value's need and the nearest other's reaches `room`. It is
/// rounded, as the value after must be tried too.
fn crossing(points: &[Point], best: u64, room: u64) -> Option<u64> {
    let known = || {
        points
            .iter()
            .filter_map(|point| Some((point.value, point.need? as f64)))
    };
    let (_, own) = known().find(|point| point.0 == best)?;
    // Blocks are rounded, so a near point gives a poor slope. Small values may all peak in the
    // optimizer, so one above is the better.
    let above = known()
        .filter(|point| point.0 > best)
        .min_by_key(|point| point.0);
    let (other, theirs) = above.or_else(|| {
        known()
            .filter(|point| point.0 < best)
            .min_by_key(|it| it.0.abs_diff(best / 2))
    })?;
    let slope = (theirs - own) / (other as f64 - best as f64);
    (slope > 0.0).then(|| best.saturating_add(((room as f64 - own) / slope).round() as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOM: u64 = 24_000;
    const CAPACITY: u64 = 25_800;

    /// The count of trials.
    fn search(range: RangeInclusive<u64>, need: impl Fn(u64) -> u64) -> usize {
        let mut points = Vec::new();
        while let Some((value, unlimited)) = next(&range, ROOM, &points) {
            points.push(Point {
                value,
                fits: Some(need(value) <= ROOM),
                need: (unlimited || need(value) <= CAPACITY).then(|| need(value)),
            });
            assert!(range.contains(&value) && points.len() < 50);
        }
        let fitting = points.iter().filter(|it| it.fits == Some(true));
        let best = fitting.map(|it| it.value).max();
        assert_eq!(best, range.rev().find(|&value| need(value) <= ROOM));
        points.len()
    }

    #[test]
    fn a_line_takes_seven_trials_at_most_even_above_a_floor() {
        for each in [1, 7, 45, 46, 47, 100, 999, 5000, 23_000, 30_000] {
            for (fixed, floor) in [(0, 0), (9000, 0), (4000, 12_000), (500, 2000)] {
                let trials = search(1..=512, |value| (fixed + each * value).max(floor));
                assert!(trials <= 7, "{each} {fixed}: {trials}");
            }
        }
    }

    #[test]
    fn other_curves_still_get_their_answer() {
        search(1..=100_000, |value| value * value / 50);
        search(0..=4000, |value| if value < 1234 { 10 } else { 90_000 });
        search(8..=8, |_| 10);
    }
}
