//! The log on standard error, with a bar for long work if that is a terminal.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use lycosa::internal::Progress;
use lycosa::internal::interpreter::LogSettings;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, reload};

const SPIN_INTERVAL: Duration = Duration::from_millis(100);

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);
static IS_JSON: AtomicBool = AtomicBool::new(false);
static FILE: Mutex<Option<File>> = Mutex::new(None);
static SETTINGS: OnceLock<(reload::Handle<Lines, Registry>, reload::Handle<Targets, Registry>)> =
    OnceLock::new();

type Lines = Box<dyn Layer<Registry> + Send + Sync>;

fn log_file() -> MutexGuard<'static, Option<File>> {
    FILE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

fn bar() -> MutexGuard<'static, Option<ProgressBar>> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Progress is told at `progress_level` or above, which lets a quiet command tell it too.
pub fn start(level: Level, progress_level: Level, is_json: bool) {
    IS_JSON.store(is_json, Ordering::Relaxed);
    let is_styled = io::stderr().is_terminal() && !is_json;
    let has_bar = is_styled
        && progress_level >= Level::INFO
        && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    let progress = if has_bar { LevelFilter::OFF } else { progress_level.min(Level::INFO).into() };
    let (lines, handle) = reload::Layer::new(lines(is_json, is_styled));
    let (wanted, levels) = reload::Layer::new(wanted(level, progress));
    _ = SETTINGS.set((handle, levels));
    let bar = has_bar
        .then(|| Bar.with_filter(Targets::new().with_target(Progress::TARGET, Level::TRACE)));
    tracing_subscriber::registry().with(lines.with_filter(wanted)).with(bar).init();
}

fn lines(is_json: bool, is_styled: bool) -> Lines {
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(|| AboveBar)
        .with_ansi(is_styled)
        // A log on a full disk, or in a closed pipe, must not take the node down with it.
        .log_internal_errors(false);
    if is_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() }
}

fn wanted(level: Level, progress: LevelFilter) -> Targets {
    let targets = Targets::new().with_default(level.min(Level::WARN));
    targets.with_target("lycosa", level).with_target(Progress::TARGET, progress)
}

/// Changes the log as a script asks.
pub fn configure(LogSettings { file, level, is_json }: LogSettings) -> io::Result<()> {
    let Some((handle, levels)) = SETTINGS.get() else { return Ok(()) };
    if let Some(path) = &file {
        *log_file() = Some(File::options().create(true).append(true).open(path)?);
    }
    if file.is_some() || is_json.is_some() {
        let is_json = is_json.unwrap_or(self::is_json());
        IS_JSON.store(is_json, Ordering::Relaxed);
        let is_styled = io::stderr().is_terminal() && !is_json && log_file().is_none();
        _ = handle.reload(lines(is_json, is_styled));
    }
    if let Some(level) = level {
        let level = [Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE]
            .get(usize::from(level).wrapping_sub(4))
            .copied();
        let level = level.unwrap_or(Level::ERROR);
        _ = levels.reload(wanted(level, level.min(Level::INFO).into()));
    }
    Ok(())
}

struct AboveBar;

impl Write for AboveBar {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if let Some(file) = &mut *log_file() {
            return file.write_all(line).map(|()| line.len());
        }
        let write = || io::stderr().write_all(line).map(|()| line.len());
        bar().as_ref().map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Tick {
    text: String,
    done: u64,
    total: Option<u64>,
    is_over: bool,
}

impl Visit for Tick {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "total" => self.total = Some(value),
            _ => self.done = value,
        }
    }

    fn record_bool(&mut self, _: &Field, value: bool) {
        self.is_over = value;
    }

    fn record_debug(&mut self, _: &Field, message: &dyn fmt::Debug) {
        self.text = format!("{message:?}");
    }
}

struct Bar;

impl<S: Subscriber> Layer<S> for Bar {
    fn on_event(&self, event: &Event, _: Context<S>) {
        if *event.metadata().level() != Level::TRACE {
            return;
        }
        let mut tick = Tick::default();
        event.record(&mut tick);
        let mut shown = bar();
        if tick.is_over {
            if let Some(bar) = shown.take() {
                bar.finish_and_clear();
            }
            return;
        }
        let bar = shown.get_or_insert_with(|| {
            let template = if tick.total.is_some() {
                "{msg} {wide_bar} {percent}%, {eta} left"
            } else {
                "{spinner} {msg}"
            };
            let style = ProgressStyle::with_template(template).expect("both are valid");
            let bar = ProgressBar::no_length().with_style(style).with_message(tick.text.clone());
            tick.total.is_none().then(|| bar.enable_steady_tick(SPIN_INTERVAL));
            bar
        });
        bar.update(|state| {
            if let Some(total) = tick.total {
                state.set_len(total);
            }
            state.set_pos(tick.done);
        });
        bar.set_message(tick.text);
    }
}
