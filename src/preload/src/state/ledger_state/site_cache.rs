//! Finds the row of a site that allocates tensors step after step, by its stack's address hash.
//!
//! A fingerprint reads several objects for each frame, and an address hash only the frames. But
//! new code that takes a freed code object's address can have the old code's hash. So a hash is
//! trusted only after it has often led to the same row as the fingerprint, and only for a short
//! stretch between checks. Once any hash has led to two rows, none is trusted again.

use crate::hash::{Map, cache};
use crate::ledger::RowId;

/// Generated code and modules' top levels are mostly gone long before this many tensors.
const CHECKS_BEFORE_TRUST: u8 = 64;
/// Between two checks a site has at most this many tensors, of at most this many MiB in all.
const CREDIT: u8 = 64;

struct Site {
    row: RowId,
    from_python: bool,
    caller: u32,
    checks: u8,
    credit: u8,
}

#[derive(Default)]
pub struct SiteCache {
    by_hash: Map<u64, Site>,
    pub misled: bool,
}

impl SiteCache {
    /// The row for a tensor, whether its thread runs Python, and the caller of its pass. `None` if
    /// a check is due.
    #[inline(always)]
    pub fn row(&mut self, hash: u64, bytes: u64) -> Option<(RowId, bool, u32)> {
        let site = self.by_hash.get_mut(&hash)?;
        // A thread with no Python frames has no code to be freed.
        let cost = bytes.div_ceil(1 << 20) * u64::from(site.from_python);
        site.credit = u64::from(site.credit).checked_sub(cost)? as u8;
        Some((site.row, site.from_python, site.caller))
    }

    /// Notes the row to which the fingerprint of a stack with this address hash has led.
    pub fn checked(&mut self, hash: u64, row: RowId, from_python: bool, caller: u32) {
        match self.by_hash.get_mut(&hash) {
            Some(site) if site.row != row => (self.by_hash, self.misled) = (Map::default(), true),
            Some(site) if site.checks < CHECKS_BEFORE_TRUST => site.checks += 1,
            Some(site) => site.credit = CREDIT,
            None if self.misled => {}
            None => {
                let site = Site {
                    row,
                    from_python,
                    caller,
                    checks: 1,
                    credit: 0,
                };
                cache(&mut self.by_hash, hash, site);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HASH: u64 = 0x1234_5678;

    /// Allocates tensors that belong in `row`, and returns how many went unchecked.
    fn unchecked(sites: &mut SiteCache, row: RowId, count: usize, bytes: u64) -> usize {
        let is_unchecked = |_: &usize| {
            sites.row(HASH, bytes).is_some() || {
                sites.checked(HASH, row, true, 0);
                false
            }
        };
        (0..count).filter(is_unchecked).count()
    }

    #[test]
    fn trust_comes_late_and_lasts_for_64_tensors_or_64_mib() {
        for (bytes, stretch) in [(512, 64), (1 << 20, 64), (20 << 20, 3), (65 << 20, 0)] {
            let mut sites = SiteCache::default();
            assert_eq!(unchecked(&mut sites, 1, 65, bytes), 0);
            let count = 10 * (stretch + 1);
            assert_eq!(unchecked(&mut sites, 1, count, bytes), 10 * stretch);
        }
    }

    #[test]
    fn a_hash_that_has_led_to_two_rows_ends_all_trust() {
        for (before, most) in [(1, 0), (64, 0), (65, 64), (1000, 64)] {
            let mut sites = SiteCache::default();
            unchecked(&mut sites, 1, before, 512);
            assert!(unchecked(&mut sites, 2, 1000, 512) <= most);
            assert_eq!(unchecked(&mut sites, 2, 1000, 512), 0);
        }
    }
}
