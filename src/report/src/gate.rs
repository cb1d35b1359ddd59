//! `--allow`, `--fail-on` and `--fail-on-growth`.

use std::str::FromStr;

use gpuwatch_analysis::words::{bytes, count, some_of};
use gpuwatch_analysis::{Cause, Comparison, Detail, FindingId, Label, Report, Severity};

/// A kind of finding that the user accepts, with any cause or with one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance(FindingId, Option<Cause>);

impl FromStr for Allowance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, cause) = text
            .split_once(':')
            .map_or((text, None), |(name, cause)| (name, Some(cause)));
        let Some(&id) = FindingId::ALL.iter().find(|id| id.as_str() == name) else {
            let known: Vec<_> = FindingId::ALL.iter().map(|id| id.as_str()).collect();
            return Err(format!("the findings are {}", some_of(&known, usize::MAX)));
        };
        let Some(cause) = cause else {
            return Ok(Self(id, None));
        };
        let known = id.causes();
        match known.iter().find(|&&known| known == cause) {
            Some(cause) => Ok(Self(id, Some(Cause(cause)))),
            None if known.is_empty() => Err(format!("{id} has no causes")),
            None => Err(format!(
                "the causes of {id} are {}",
                some_of(known, usize::MAX)
            )),
        }
    }
}

/// Turns the accepted findings into notes that say so.
pub fn allow(report: &mut Report, allowances: &[Allowance]) {
    for group in &mut report.groups {
        let lead = &report.findings[group.findings[0]];
        let covers = |Allowance(id, cause): &Allowance| {
            *id == lead.id && (cause.is_none() || *cause == lead.cause)
        };
        if lead.severity == Severity::Note || !allowances.iter().any(covers) {
            continue;
        }
        let text = format!("this {} is accepted by --allow", lead.severity);
        let remark = Detail {
            label: Label::Note,
            text,
            site: None,
        };
        for &index in &group.findings {
            report.findings[index].severity = Severity::Note;
            report.findings[index].details.push(remark.clone());
        }
        group.details.push(remark);
        group.accepted = true;
    }
    report.sort();
}

/// How far a peak may rise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    Percent(f64),
    Bytes(f64),
}

impl FromStr for Growth {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let share = text
            .strip_suffix('%')
            .and_then(|number| number.trim().parse().ok());
        let share = share.filter(|share: &f64| (0.0..f64::INFINITY).contains(share));
        let size = crate::units::size(text)
            .ok()
            .map(|bytes| Self::Bytes(bytes as f64));
        (share.map(Self::Percent).or(size))
            .ok_or_else(|| "expected a share, such as 5%, or a size, such as 200MiB".to_owned())
    }
}

/// Why the report fails `--fail-on`, if it does. Against a baseline only new findings count.
pub fn findings(report: &Report, least: Severity) -> Option<String> {
    let (kind, severities): (_, Vec<_>) = match &report.baseline {
        Some(comparison) => (
            "new finding",
            Comparison::told(&comparison.new)
                .map(|new| new.severity)
                .collect(),
        ),
        None => (
            "finding",
            report
                .told()
                .into_iter()
                .map(|group| report.lead(group).severity)
                .collect(),
        ),
    };
    let met = severities
        .into_iter()
        .filter(|&severity| severity >= least)
        .count();
    (met > 0).then(|| format!("--fail-on {least} is met by {}", count(met, kind)))
}

/// Why the comparison fails `--fail-on-growth`, if it does.
pub fn growth(comparison: &Comparison, limit: Growth) -> Option<String> {
    // A GPU that the baseline did not use is held to the baseline's fullest.
    let fullest = comparison
        .gpus
        .iter()
        .filter_map(|gpu| gpu.before_bytes)
        .max()
        .unwrap_or(0);
    let over = comparison.gpus.iter().filter_map(|gpu| {
        let before = gpu.before_bytes.unwrap_or(fullest);
        let rise = gpu.after_bytes?.checked_sub(before)?;
        let allowed = match limit {
            Growth::Percent(percent) => before as f64 * percent / 100.0,
            Growth::Bytes(bytes) => bytes,
        };
        (rise as f64 > allowed).then_some((rise, before, &gpu.label))
    });
    let (rise, before, label) = over.max()?;
    Some(format!(
        "--fail-on-growth is met: the peak of {label} rose by {} from {}",
        bytes(rise),
        bytes(before)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_needs_its_unit() {
        assert_eq!("2.5%".parse(), Ok(Growth::Percent(2.5)));
        assert_eq!("1.5 GiB".parse(), Ok(Growth::Bytes(1_610_612_736.0)));
        assert_eq!("0".parse(), Ok(Growth::Bytes(0.0)));
        for bad in ["5", "-1%", "", "%", "inf%", "3 miles"] {
            assert!(bad.parse::<Growth>().is_err(), "{bad}");
        }
    }
}
