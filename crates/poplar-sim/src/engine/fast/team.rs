//! Shares a step's jobs among threads that stay awake for the next step.
//!
//! A step often takes less time than it takes to wake a thread, so rayon's own waiting would leave cores idle.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How long a thread that has run out of jobs looks for more before it may sleep.
const PATIENCE: Duration = Duration::from_micros(500);

/// The jobs that one thread takes first. It gets the same stretch of each step, and so finds its operands in its cache.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl Share {
    fn new(jobs: Range<usize>) -> Self {
        Self { next: jobs.start.into(), end: jobs.end }
    }

    fn take(&self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&job| job < self.end)
    }
}

/// Calls `run` once for each of `0..jobs`, on the threads of the current pool.
pub(super) fn share_out(jobs: usize, run: impl Fn(usize) + Sync) {
    let threads = rayon::current_num_threads().min(jobs);
    if threads < 2 {
        return (0..jobs).for_each(run);
    }
    let share = |member: usize| Share::new(member * jobs / threads..(member + 1) * jobs / threads);
    let shares: Vec<_> = (0..threads).map(share).collect();
    let done = AtomicUsize::new(0);
    let work = || {
        let own = rayon::current_thread_index().unwrap_or(0);
        for share in shares.iter().cycle().skip(own).take(threads) {
            let taken = std::iter::from_fn(|| share.take()).map(&run).count();
            done.fetch_add(taken, Ordering::Relaxed);
        }
    };
    let leader = std::thread::current().id();
    let is_leader = move || std::thread::current().id() == leader;
    let linger = move || stay_awake_until(|| is_leader() || rayon::yield_now() != Some(rayon::Yield::Idle));
    rayon::in_place_scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|_| {
                work();
                if !is_leader() {
                    rayon::spawn(linger);
                }
            });
        }
        work();
        stay_awake_until(|| done.load(Ordering::Relaxed) == jobs);
    });
}

fn stay_awake_until(is_over: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_over() && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_job_runs_once_on_any_number_of_threads() {
        for threads in [1, 2, 5] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            for jobs in 0..20 {
                let runs: Vec<_> = (0..jobs).map(|_| AtomicUsize::new(0)).collect();
                pool.install(|| share_out(jobs, |job| _ = runs[job].fetch_add(1, Ordering::Relaxed)));
                assert!(runs.into_iter().all(|runs| runs.into_inner() == 1), "{jobs} on {threads}");
            }
        }
    }
}
