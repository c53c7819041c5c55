//! `popsim report`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use poplar_sim::Profile;

use crate::flags::OutputFlags;
use crate::report::{main_figures, write_files};
use crate::{console, files};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file that --profile wrote
    #[arg(value_name = "PROFILE.json")]
    saved: PathBuf,
    /// Another, to compare it with
    #[arg(long, value_name = "OTHER.json")]
    against: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlags,
}

fn read(path: &Path) -> Result<Profile> {
    let read = || Ok::<_, anyhow::Error>(Profile::from_json(&std::fs::read_to_string(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub(crate) fn run(args: &Args) -> Result<()> {
    files::check_writable(args.output.files())?;
    files::check_not_read(args.output.files(), args.against.iter().chain([&args.saved]).cloned())?;
    let mut profile = read(&args.saved)?;
    let mut against = args.against.as_deref().map(read).transpose()?;
    // Two profiles of one model are told apart by their files.
    if let Some((other, path)) =
        against.as_mut().zip(args.against.as_ref()).filter(|(other, _)| other.title == profile.title)
    {
        for (profile, path) in [(&mut profile, &args.saved), (other, path)] {
            profile.title = format!("{} ({})", profile.title, popsim_inputs::title(path)).trim().to_owned();
        }
    }
    write_files(&args.output, &profile, against.as_ref())?;
    if args.output.json {
        let mut object = main_figures(&profile);
        against.iter().for_each(|against| object["against"] = main_figures(against));
        return console::print(format_args!("{object:#}"));
    }
    console::print(match &against {
        Some(against) => popsim_report::comparison(&profile, against),
        None => popsim_report::summary(&profile),
    })
}
