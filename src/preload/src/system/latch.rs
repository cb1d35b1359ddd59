//! A lock that is cheaper to release than the standard one.
//!
//! An atomic exchange would wait for every store before it, and the holder's stores often miss the
//! cache. So unlocking is a plain load and store. A waiter whose mark falls between the two is not
//! woken: it nearly always finds the word changed and does not sleep, and else it wakes by itself.
//!
//! There is no poisoning: a panic stops the recorder, and what still runs only winds down.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{MILLISECOND, wait_while, wake};

const FREE: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;
const SPINS: usize = 100;
const LONGEST_SLEEP: u64 = 5 * MILLISECOND;

/// The start of the value shares a cache line with the lock's word.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Latch<T> {
    word: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that holds the guard can reach the value.
unsafe impl<T: Send> Sync for Latch<T> {}

pub struct Held<'a, T>(&'a Latch<T>, PhantomData<&'a mut T>);

impl<T> Latch<T> {
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Held<'_, T>> {
        let taken = self.word.compare_exchange(FREE, HELD, Acquire, Relaxed);
        taken.ok().map(|_| Held(self, PhantomData))
    }

    #[inline(always)]
    pub fn lock(&self) -> Held<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Held<'_, T> {
        for _ in 0..SPINS {
            match self.word.load(Relaxed) {
                FREE => match self.try_lock() {
                    Some(held) => return held,
                    None => continue,
                },
                HELD => std::hint::spin_loop(),
                _ => break,
            }
        }
        while self.word.swap(AWAITED, Acquire) != FREE {
            wait_while(&self.word, AWAITED, LONGEST_SLEEP);
        }
        Held(self, PhantomData)
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        let word = &self.0.word;
        let awaited = word.load(Relaxed) == AWAITED;
        word.store(FREE, Release);
        if awaited {
            wake(word, 1);
        }
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn one_thread_holds_it_at_a_time() {
        let latch = Latch::<u64>::default();
        thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| {
                    for turn in 0..20_000 {
                        let mut count = latch.lock();
                        let before = *count;
                        if turn % 100 == 0 {
                            assert!(latch.try_lock().is_none());
                            thread::yield_now();
                        }
                        *count = before + 1;
                    }
                });
            }
        });
        assert_eq!(*latch.lock(), 16 * 20_000);
    }

    #[test]
    fn a_waiter_that_nobody_wakes_still_gets_it() {
        let latch = Latch::<u64>::default();
        let held = latch.lock();
        thread::scope(|scope| {
            scope.spawn(|| *latch.lock() += 1);
            while latch.word.load(Relaxed) != AWAITED {
                thread::yield_now();
            }
            thread::sleep(std::time::Duration::from_millis(20));
            // As a holder does that read the word just before the waiter marked it.
            std::mem::forget(held);
            latch.word.store(FREE, Release);
        });
        assert_eq!(*latch.lock(), 1);
    }
}
