//! Which failures are worth another try, and how long to wait for it.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::Result;
use super::client::Response;

const MAX_RETRIES: u32 = 5;
/// Each later wait is twice the one before.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// If the server asks for more, the user is told instead of kept waiting.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub(super) enum Failure {
    /// Another try may succeed, after `wait` if the server has named one. A copy in the cache is still good.
    Passing { problem: String, wait: Option<Duration> },
    /// Another try would end the same way, but a copy in the cache is still good.
    Unusable(String),
    /// Neither another try nor the cache is a way out.
    Final(String),
}

impl Failure {
    pub(super) fn passing(problem: String) -> Self {
        Self::Passing { problem, wait: None }
    }

    /// Puts what was going on before the cause.
    pub(super) fn within(mut self, context: &str) -> Self {
        let (Self::Passing { problem, .. } | Self::Unusable(problem) | Self::Final(problem)) = &mut self;
        *problem = format!("{context}: {problem}");
        self
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Passing { problem, .. } | Self::Unusable(problem) | Self::Final(problem)) = self;
        f.write_str(problem)
    }
}

#[derive(Default)]
pub(super) struct Retries {
    made: u32,
}

impl Retries {
    /// How long to wait before the next try, or the error to give up with.
    pub(super) fn wait_after(&mut self, failure: Failure) -> Result<Duration> {
        let Failure::Passing { problem, wait } = failure else { return Err(failure.to_string()) };
        if self.made == MAX_RETRIES {
            return Err(format!("{problem} (tried {} times)", MAX_RETRIES + 1));
        }
        let wait = wait.unwrap_or(FIRST_WAIT * 2_u32.pow(self.made));
        if wait > LONGEST_WAIT {
            return Err(format!("{problem}; it asks for a wait of {} s before the next try", wait.as_secs()));
        }
        self.made += 1;
        tracing::warn!("{problem}; trying again in {:.2} s", wait.as_secs_f64());
        Ok(wait)
    }
}

/// The wait that a server names in `Retry-After`, or in the Hub's `RateLimit`.
pub(super) fn asked_wait(response: &Response) -> Option<Duration> {
    let until_reset = response.header("ratelimit").and_then(until_reset);
    until_reset.or_else(|| retry_after(response.header("retry-after")?))
}

/// The header holds seconds or a date.
fn retry_after(header: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(header).ok()?.duration_since(SystemTime::now()).ok();
    header.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// In `"resolvers";r=0;t=55`, no requests remain for the next 55 seconds.
fn until_reset(header: &str) -> Option<Duration> {
    let number = |key| header.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok());
    number("t=").filter(|_| number("r=") == Some(0)).map(Duration::from_secs)
}
