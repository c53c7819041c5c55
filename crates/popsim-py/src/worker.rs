//! Does work on a thread of its own, while the caller waits without the GIL and can still be interrupted.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use popart_ir::Error;
use poplar_sim::Cause;
use popsim_options::{EngineOptions, Keywords, invalid};
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const SIGNAL_PERIOD: Duration = Duration::from_millis(30);
/// As much as the command's main thread has.
const STACK_BYTES: usize = 8 << 20;

pyo3::import_exception!(popsim._errors, PopsimError);
pyo3::import_exception!(popsim._errors, InvalidError);
pyo3::import_exception!(popsim._errors, DeviceFault);
pyo3::import_exception!(popsim._errors, DoesNotFitError);

pub(crate) fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    match &error {
        Error::Device(poplar_sim::Error::Own(cause)) if let Some(own) = raised(cause) => own,
        Error::Device(poplar_sim::Error::Fault { step, tile, problem, cause: Some(cause), .. })
            if let Some(own) = raised(cause) =>
        {
            Python::attach(|py| {
                let locate = py.import("popsim._errors")?.getattr("locate")?;
                locate.call1((own.value(py), problem, tile, step)).map(drop)
            })
            .map_or_else(|other| other, |()| own)
        }
        Error::Device(poplar_sim::Error::OutOfMemory(profile)) => {
            DoesNotFitError::new_err((error.to_string(), profile.to_json().ok()))
        }
        Error::Device(poplar_sim::Error::Fault { .. } | poplar_sim::Error::HostMemory(_)) => {
            DeviceFault::new_err(error.to_string())
        }
        _ => InvalidError::new_err(error.to_string()),
    }
}

/// The exception behind an error, if Python code has raised it.
fn raised(cause: &Cause) -> Option<PyErr> {
    cause.downcast_ref::<PyErr>().map(|error| Python::attach(|py| error.clone_ref(py)))
}

/// Reads the keyword options, which Python gives as JSON.
pub(crate) fn keywords(json: &str) -> PyResult<Keywords> {
    Keywords::from_json(json).map_err(raise)
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Threads for compiling and running. A forked process lacks its parent's, so it starts its own.
#[derive(Clone, Default)]
pub(crate) struct Workers {
    threads: usize,
    pool: Arc<Mutex<Option<OwnedPool>>>,
}

/// A process's id, and the pool that it started.
type OwnedPool = (u32, Arc<ThreadPool>);

enum Message<T> {
    Warning(String),
    Done(popart_ir::Result<T>),
}

impl Workers {
    /// As many as `threads` says, or else one for each core.
    pub(crate) fn new(keywords: &Keywords) -> PyResult<Self> {
        let options: EngineOptions = keywords.parse().map_err(raise)?;
        Ok(Self { threads: options.threads.unwrap_or(0), ..Self::default() })
    }

    fn pool(&self) -> popart_ir::Result<Arc<ThreadPool>> {
        let mut current = locked(&self.pool);
        let process = std::process::id();
        if let Some((_, pool)) = current.as_ref().filter(|(owner, _)| *owner == process) {
            return Ok(pool.clone());
        }
        let pool = ThreadPoolBuilder::new().num_threads(self.threads).stack_size(STACK_BYTES).build();
        let pool = Arc::new(pool.map_err(|error| invalid("cannot start threads", error))?);
        // Dropping a parent's pool would wake threads that are not here.
        std::mem::forget(current.replace((process, pool.clone())));
        Ok(pool)
    }

    /// As [`detached`], on these threads, for work that cannot be stopped.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> popart_ir::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let workers = self.clone();
        detached(py, move |_| workers.install(work))
    }

    /// As [`run`](Self::run), once no other call has `state`. That is waited for outside the pool, since a thread of
    /// the pool that waits for its own work takes up other calls meanwhile.
    pub(crate) fn with<S: Send + 'static, T: Send + 'static>(
        &self,
        py: Python<'_>,
        state: &Arc<Mutex<S>>,
        work: impl FnOnce(&mut S, Arc<AtomicBool>) -> popart_ir::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let (workers, state) = (self.clone(), state.clone());
        detached(py, move |stop| {
            let state = &mut *locked(&state);
            match stop.load(Ordering::Relaxed) {
                true => Err(Error::Device(poplar_sim::Error::Stopped)),
                false => workers.install(|| work(state, stop)),
            }
        })
    }

    /// As [`with`](Self::with), but Ctrl-C waits for it, so that a file is not left half written when Python exits.
    pub(crate) fn to_the_end<S: Send>(
        &self,
        py: Python<'_>,
        state: &Mutex<S>,
        work: impl FnOnce(&mut S) -> popart_ir::Result<()> + Send,
    ) -> PyResult<()> {
        let run = || {
            let state = &mut *locked(state);
            self.install(|| work(state))
        };
        py.detach(run).map_err(raise)
    }

    pub(crate) fn install<T: Send>(
        &self,
        work: impl FnOnce() -> popart_ir::Result<T> + Send,
    ) -> popart_ir::Result<T> {
        let logger = tracing::dispatcher::get_default(Clone::clone);
        self.pool()?.install(|| tracing::dispatcher::with_default(&logger, work))
    }
}

/// Gives what `work` returns, and passes its warnings on to Python. After Ctrl-C it sets the flag that `work` is
/// given, and returns at once.
pub(crate) fn detached<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(Arc<AtomicBool>) -> popart_ir::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    let stop = Arc::new(AtomicBool::new(false));
    let flag = stop.clone();
    let job = move || {
        let logger =
            tracing_subscriber::registry().with(Warnings(sender.clone()).with_filter(LevelFilter::WARN));
        let _ = sender.send(Message::Done(tracing::subscriber::with_default(logger, || work(flag))));
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(job);
    thread.map_err(|error| raise(invalid("cannot start a thread", error)))?;
    let mut warnings = Vec::new();
    let result = loop {
        let message;
        (message, receiver) = py.detach(move || (receiver.recv_timeout(SIGNAL_PERIOD), receiver));
        match message {
            Ok(Message::Done(result)) => break result,
            Ok(Message::Warning(text)) => warnings.extend((!warnings.contains(&text)).then_some(text)),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                return Err(PopsimError::new_err(
                    "popsim panicked, which is a bug; standard error says where",
                ));
            }
            Err(mpsc::RecvTimeoutError::Timeout) => {
                py.check_signals().inspect_err(|_| stop.store(true, Ordering::Relaxed))?
            }
        }
    };
    for text in warnings {
        py.import("popsim._errors")?.call_method1("warn", (text,))?;
    }
    result.map_err(raise)
}

struct Warnings<T>(mpsc::Sender<Message<T>>);

impl<S: Subscriber, T: Send + 'static> Layer<S> for Warnings<T> {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                let _ = self.0.send(Message::Warning(format!("{value:?}")));
            }
        });
    }
}
