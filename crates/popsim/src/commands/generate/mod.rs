//! `popsim generate`

mod flags;
mod stream;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use flags::GenerationFlags;
use popart_ir::{GenerationProfile, Generator, Largest};
use popsim_inputs::text::{Job, TextModel};
use popsim_options::ModelOptions;
use popsim_report::text::{duration, table};
use serde_json::{Value, json};
use stream::Stream;

use crate::fit::FitFlag;
use crate::flags::{OutputFlags, start_threads};
use crate::report::{Report, main_figures, timed, warn_if_too_large, write_files};
use crate::{console, files};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A decoder with a key-value cache: an ONNX file, its folder, or hf:OWNER/REPO/PATH on Hugging Face
    model: PathBuf,
    #[command(flatten)]
    generation: GenerationFlags,
    #[command(flatten)]
    options: ModelOptions,
    #[command(flatten)]
    fit: FitFlag,
    #[command(flatten)]
    output: OutputFlags,
}

/// The new tokens, and the host's seconds for each step.
#[derive(Default)]
struct Made {
    tokens: Vec<Vec<u32>>,
    seconds: Vec<f64>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let flags = &args.generation;
    let for_prefill = prefill_files(&args.output);
    let written = || args.output.files().chain(for_prefill.files());
    files::check_writable(written())?;
    let device = &args.options.device;
    start_threads(device)?;
    args.options.check()?;
    let mut report = Report::new(&args.output, device, popsim_inputs::title(&args.model))?;
    let load = || {
        files::with_downloads(|progress| TextModel::load(&args.model, flags.tokenizer.as_deref(), progress))
    };
    let text = timed(&mut report.wall.load_s, load)?;
    let read = flags.inputs.files().chain(device.target.file()).chain(text.files.clone());
    files::check_not_read(written(), read)?;

    // One that does not fit still has figures to show.
    let options = args.options.for_model(text.model.decoder())?.allow_out_of_memory(true);
    let mut generator = text.generator(options, args.options.pruning())?;
    let mut job = text.job(&flags.request(&text, &args.options)?)?;
    args.fit.search(&mut report, |progress| generator.fit(&job.prompts, &job.generation, progress))?;
    let mut profile = timed(&mut report.wall.compile_s, || generator.compile(&job.prompts, &job.generation))?;
    let may_run = profile.decode.fits || device.engine.allow_out_of_memory;
    let search = || generator.largest(&job.prompts, &job.generation);
    let largest = flags.decoding.find_largest.then(search).transpose()?;

    let mut made = Made::default();
    if may_run && !flags.profile_only {
        timed(&mut report.wall.compile_s, || {
            text.detect_languages(&mut generator, &mut job)?;
            generator.load(&job.prompts, &job.generation)
        })?;
        made = generate(&mut generator, &text, &job, !args.output.json)?;
    }
    let title = popsim_inputs::title(&args.model);
    (profile.prefill.title, profile.decode.title) = (format!("{title}, prefill"), title);
    write_files(&OutputFlags { report: None, ..args.output.clone() }, &profile.decode, None)?;
    write_files(&for_prefill, &profile.prefill, None)?;
    if let Some(path) = &args.output.report {
        let answers = text.answers(&profile, largest);
        files::write_text(
            path,
            &popsim_report::generation_html(&answers, &profile.prefill, &profile.decode),
        )?;
    }
    if args.output.json {
        console::print(format_args!("{:#}", as_json(&text, &profile, largest, &made, &report)?))?;
    } else {
        console::print(as_text(&text, &profile, largest, &made, &report))?;
    }
    if !may_run {
        let error = popart_ir::Error::from(poplar_sim::Error::OutOfMemory(Box::new(profile.decode)));
        return Err(anyhow::Error::from(error).context("the model and its cache"));
    }
    warn_if_too_large(&profile.decode);
    Ok(())
}

/// A profile or a trace is of one program, so prefill's go beside decode's, as in `NAME.prefill.json`.
fn prefill_files(flags: &OutputFlags) -> OutputFlags {
    let beside =
        |path: &Path| (path.is_file() || !path.exists()).then(|| path.with_extension("prefill.json"));
    let [profile, trace] = [&flags.profile, &flags.trace].map(|path| path.as_deref().and_then(beside));
    OutputFlags { profile, trace, report: None, json: false }
}

fn generate(generator: &mut Generator, text: &TextModel, job: &Job, shows_text: bool) -> Result<Made> {
    let mut stream = shows_text.then(|| Stream::new(text, &job.ids));
    let mut seconds = Vec::new();
    let mut shown = Ok(());
    let mut start = Instant::now();
    let tokens = generator.generate_with(&job.prompts, &job.generation, |made| {
        seconds.push(start.elapsed().as_secs_f64());
        shown = stream.as_mut().map_or(Ok(()), |stream| stream.show(made));
        start = Instant::now();
        if shown.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    shown.and_then(|()| stream.map_or(Ok(()), |stream| stream.finish(&tokens)))?;
    Ok(Made { tokens, seconds })
}

fn as_json(
    text: &TextModel,
    profile: &GenerationProfile,
    largest: Option<Largest>,
    made: &Made,
    report: &Report<'_>,
) -> Result<Value> {
    let mut object = text.figures(profile, &made.tokens, largest)?;
    object["prefill"] = main_figures(&profile.prefill);
    object["decode"] = main_figures(&profile.decode);
    object["wall"] = json!(report.wall);
    object["wall"]["token_s"] = json!(made.seconds);
    report.extra.iter().for_each(|(key, value)| object[key] = value.clone());
    Ok(object)
}

fn as_text(
    text: &TextModel,
    profile: &GenerationProfile,
    largest: Option<Largest>,
    made: &Made,
    report: &Report<'_>,
) -> String {
    let rows = text.answers(profile, largest).into_iter().map(|(name, value)| [format!("  {name}"), value]);
    let mut answers = table(["On the device", ""], 2, rows);
    answers.extend(
        largest.is_none().then_some("\nThe last two are extrapolated, and --find-largest checks them."),
    );
    let mut later = made.seconds.get(1..).unwrap_or_default().to_vec();
    later.sort_by(f64::total_cmp);
    let mut host = format!(
        "loaded in {}, compiled in {}",
        duration(report.wall.load_s),
        duration(report.wall.compile_s)
    );
    host.extend(
        later.get(later.len() / 2).map(|&median| format!(", {} for each later token", duration(median))),
    );
    let decode = format!("One step of decoding:\n{}", popsim_report::summary(&profile.decode));
    let sections = [decode].into_iter().chain(report.lines.clone()).chain([answers]);
    Vec::from_iter(sections.chain([format!("On this host: {host}. Cycles are estimates.")])).join("\n\n")
}
