//! Options that say which patterns may rewrite a model.

use clap::{Args, ValueEnum};
use popart_ir::{PatternLevel, Patterns, Result};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Level {
    None,
    Minimal,
    Default,
    All,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Patterns")]
pub struct PatternOptions {
    /// The patterns to start from
    #[arg(long, value_enum, value_name = "LEVEL", default_value = "default")]
    patterns: Level,
    /// Switch a pattern on
    #[arg(long = "enable-pattern", value_name = "NAME")]
    enable_patterns: Vec<String>,
    /// Switch a pattern off
    #[arg(long = "disable-pattern", value_name = "NAME")]
    disable_patterns: Vec<String>,
}

impl PatternOptions {
    pub fn patterns(&self) -> Result<Patterns> {
        let level = match self.patterns {
            Level::None => PatternLevel::None,
            Level::Minimal => PatternLevel::Minimal,
            Level::Default => PatternLevel::Default,
            Level::All => PatternLevel::All,
        };
        let mut switches = self
            .enable_patterns
            .iter()
            .map(|name| (name, true))
            .chain(self.disable_patterns.iter().map(|name| (name, false)));
        switches.try_fold(Patterns::new(level), |patterns, (name, enabled)| patterns.with(name, enabled))
    }
}
