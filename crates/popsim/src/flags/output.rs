//! Flags that say what to write.

use std::path::PathBuf;

use clap::Args;

#[derive(Args, Clone)]
#[command(next_help_heading = "Output")]
pub(crate) struct OutputFlags {
    /// Write the whole profile, also if the model does not fit
    #[arg(long, value_name = "FILE.json")]
    pub profile: Option<PathBuf>,
    /// Write the profile as one web page, which opens offline
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Write the timeline for Perfetto
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,
    /// Print the summary as one JSON object
    #[arg(long)]
    pub json: bool,
}

impl OutputFlags {
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.profile, &self.report, &self.trace].into_iter().flatten()
    }
}
