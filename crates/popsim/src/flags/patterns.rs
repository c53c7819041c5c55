//! Flags that say which patterns may rewrite a model.

use anyhow::Result;
use clap::{Args, ValueEnum};
use popart_ir::{PatternLevel, Patterns};

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    None,
    Minimal,
    Default,
    All,
}

#[derive(Args)]
#[command(next_help_heading = "Patterns")]
pub(crate) struct PatternFlags {
    /// The patterns to start from
    #[arg(long, value_enum, value_name = "LEVEL", default_value = "default")]
    patterns: Level,
    /// Switch a pattern on
    #[arg(long, value_name = "NAME")]
    enable_pattern: Vec<String>,
    /// Switch a pattern off
    #[arg(long, value_name = "NAME")]
    disable_pattern: Vec<String>,
}

impl PatternFlags {
    pub(crate) fn patterns(&self) -> Result<Patterns> {
        let level = match self.patterns {
            Level::None => PatternLevel::None,
            Level::Minimal => PatternLevel::Minimal,
            Level::Default => PatternLevel::Default,
            Level::All => PatternLevel::All,
        };
        let mut switches = self
            .enable_pattern
            .iter()
            .map(|name| (name, true))
            .chain(self.disable_pattern.iter().map(|name| (name, false)));
        Ok(switches
            .try_fold(Patterns::new(level), |patterns, (name, enabled)| patterns.with(name, enabled))?)
    }
}
