//! Everything that reaches the terminal. Results go to standard output, and all else to standard error.

use std::collections::HashSet;
use std::fmt::{Debug, Display};
use std::io::{ErrorKind, Write};
use std::sync::Mutex;

use anyhow::{Context, Result};
use popart_ir::Dim;
use popsim_report::text::harmless;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{self, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

/// Prints a result. A reader that has gone away, as `head` does, is no error.
pub(crate) fn print(text: impl Display) -> Result<()> {
    print_part(format_args!("{text}\n"))
}

/// As [`print()`], at once and without ending the line.
pub(crate) fn print_part(text: impl Display) -> Result<()> {
    let mut out = std::io::stdout();
    match write!(out, "{}", harmless(&text.to_string())).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints what is not a result.
pub(crate) fn note(text: impl Display) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(std::io::stderr(), "{}", harmless(&text.to_string()));
}

pub(crate) fn error(error: &anyhow::Error) {
    note(format_args!("error: {error:#}"));
    match error.downcast_ref() {
        Some(popart_ir::Error::Device(poplar_sim::Error::OutOfMemory(profile))) => {
            note(crate::summary::remedies(profile))
        }
        Some(popart_ir::Error::Diverged { .. }) => note("  try: a lower --lr, or --clip-norm"),
        Some(popart_ir::Error::UnboundShape { input, unbound, .. }) => {
            let named =
                unbound.iter().map(|dim| matches!(dim, Dim::Named(_)).then(|| format!("--dim {dim}=SIZE")));
            let flags = named.collect::<Option<Vec<_>>>().filter(|flags| !flags.is_empty());
            note(format_args!(
                "  try: {}",
                flags.map_or_else(|| format!("--shape {input}=NxN"), |flags| flags.join(" "))
            ));
        }
        _ => {}
    }
}

/// Shows each of the libraries' warnings once. With `POPSIM_LOG=debug`, it shows their plans too.
pub(crate) fn show_warnings() {
    let level =
        std::env::var("POPSIM_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::WARN);
    tracing_subscriber::registry().with(Once::default().with_filter(level)).init();
}

#[derive(Default)]
struct Once(Mutex<HashSet<String>>);

impl<S: Subscriber> Layer<S> for Once {
    fn on_event(&self, event: &Event<'_>, _: layer::Context<'_, S>) {
        let mut line = if *event.metadata().level() <= Level::WARN { "warning:" } else { "log:" }.to_owned();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            line += &if field.name() == "message" {
                format!(" {value:?}")
            } else {
                format!(" {field}={value:?}")
            };
        });
        if self.0.lock().is_ok_and(|mut shown| shown.insert(line.clone())) {
            note(line);
        }
    }
}
