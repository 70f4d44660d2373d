//! `lycosa bench`: load on any IPROTO server, with its replies checked and timed.

mod options;
mod output;

use std::io::{self, Write};
use std::pin::{Pin, pin};
use std::sync::Arc;

use clap::ArgMatches;
use lycosa::internal::load::{Progress, Report, Target, Workload};

use crate::{Outcome, catch_stop_signals, raise_file_limit};
use options::Options;
use output::Meter;

pub use options::command;

pub async fn run(arguments: &ArgMatches) -> Outcome {
    let options = Options::read(arguments)?;
    raise_file_limit();
    let (first, second) = (pin!(catch_stop_signals()?), catch_stop_signals()?);
    // Ending in order takes the server's help, which may never come.
    let timed_out = async {
        second.await;
        catch_stop_signals()?.await;
        Err(format!("stopped at once; {}", left_behind(&options)).into())
    };
    tokio::select! {
        outcome = bench(&options, first) => outcome,
        outcome = timed_out => outcome,
    }
}

fn left_behind(options: &Options) -> String {
    format!("the space {:?} may be left, until a run without --keep drops it", options.space)
}

async fn bench(options: &Options, stop: Pin<&mut impl Future<Output = &'static str>>) -> Outcome {
    let Options { address, space, rows, fills, time_limit, .. } = options;
    let mut target = Target::open(address, space, rows.clone(), *fills, *time_limit).await?;
    let measured = measure(&mut target, options, stop).await;
    if options.keeps_space || !fills {
        return measured;
    }
    match (measured, target.drop_space().await) {
        (measured, Ok(())) => measured,
        (Err(error), Err(_)) => Err(format!("{error}; {}", left_behind(options)).into()),
        (Ok(()), Err(error)) => Err(format!("{error}; {}", left_behind(options)).into()),
    }
}

async fn measure(
    target: &mut Target,
    options: &Options,
    mut stop: Pin<&mut impl Future<Output = &'static str>>,
) -> Outcome {
    options.replicas.iter().try_for_each(|replica| target.watch_replica(replica))?;
    let mut fill = None;
    if options.fills {
        let filling = options.workload.filling();
        let (report, signal) = stage("filling", target, &filling, options, stop.as_mut()).await?;
        signal.map_or(Ok(()), |signal| Err(format!("stopped by {signal} while filling")))?;
        fill = Some(report);
    }
    let (report, _) = stage("running", target, &options.workload, options, stop).await?;
    let text = match options.prints_json {
        true => output::json(options, fill.as_ref(), &report),
        false => output::table(options, fill.as_ref(), &report),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Runs one load. A signal ends it early, and is returned with what has been measured by then.
async fn stage(
    name: &'static str,
    target: &Target,
    workload: &Workload,
    options: &Options,
    mut stop: Pin<&mut impl Future<Output = &'static str>>,
) -> Outcome<(Report, Option<&'static str>)> {
    let (progress, mut signal) = (Arc::new(Progress::default()), None);
    let mut meter = Meter::new(name, workload.length, options.row_count);
    let (mut load, mut ticks) = (pin!(target.run(workload, &progress)), Meter::ticks());
    loop {
        tokio::select! {
            report = &mut load => return Ok((report?, signal)),
            name = &mut stop, if signal.is_none() => {
                signal = Some(name);
                progress.stop();
            }
            _ = ticks.tick() => meter.show(progress.answered()),
        }
    }
}
