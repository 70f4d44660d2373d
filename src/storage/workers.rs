//! Spreading work over threads, without changing its order.

use std::cmp::Ordering;
use std::num::NonZeroUsize;
use std::{io, thread};

use crossbeam_channel::bounded;

/// With more, the one thread that reads or writes the file could not keep them busy.
const MAX_WORKERS: usize = 4;
/// The items that each worker may have waiting or finished.
const QUEUE_LEN: usize = 4;
const MIN_ITEMS_FOR_THREADS: usize = 20_000;
/// Less than this is done sooner than threads are started.
const MIN_BYTES_FOR_THREADS: u64 = 256 << 10;

/// How many items may wait for the thread that consumes them.
const ITEMS_AHEAD: usize = 4;

fn worker_count() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_WORKERS)
}

/// This is like `sort_unstable_by`, on several threads if there is enough to sort.
pub fn sort<T: Send>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering + Sync) {
    if items.len() < MIN_ITEMS_FOR_THREADS {
        items.sort_unstable_by(compare);
    } else if !items.is_sorted_by(|a, b| compare(a, b).is_le()) {
        sort_on(worker_count(), items, &compare);
    }
}

fn sort_on<T: Send>(
    threads: usize,
    items: &mut [T],
    compare: &(impl Fn(&T, &T) -> Ordering + Sync),
) {
    if threads < 2 {
        return items.sort_unstable_by(compare);
    }
    let (low, _, high) = items.select_nth_unstable_by(items.len() / 2, compare);
    let has_helper = thread::scope(|scope| {
        let helper = thread::Builder::new().name("sort".into());
        let started = helper.spawn_scoped(scope, || sort_on(threads / 2, low, compare));
        sort_on(threads - threads / 2, high, compare);
        started.is_ok()
    });
    if !has_helper {
        low.sort_unstable_by(compare);
    }
}

/// Takes `items` and gives `consume` their results, in order and on this thread. In between, each
/// goes through one of the functions that `worker` makes, one for each of several threads.
/// `size` is about how many bytes the items have, and `niceness` how far the threads give way to others.
///
/// The outer error is a failure to start a thread.
pub fn map_in_order<I: Send, O: Send, W: FnMut(I) -> O, E>(
    (name, niceness): (&str, i32),
    size: u64,
    items: impl Iterator<Item = I>,
    worker: impl Fn() -> W + Sync,
    mut consume: impl FnMut(O) -> Result<(), E>,
) -> io::Result<Result<(), E>> {
    if size < MIN_BYTES_FOR_THREADS {
        return Ok(items.map(worker()).try_for_each(consume));
    }
    let count = worker_count();
    thread::scope(|scope| {
        let mut lines = Vec::new();
        for _ in 0..count {
            let ((input, inputs), (output, outputs)) = (bounded(QUEUE_LEN), bounded(QUEUE_LEN));
            let work = |inputs: crossbeam_channel::Receiver<I>,
                        output: crossbeam_channel::Sender<O>| {
                // On Linux this is for the calling thread alone.
                _ = rustix::process::nice(niceness);
                _ = inputs.into_iter().map(worker()).try_for_each(|result| output.send(result));
            };
            thread::Builder::new()
                .name(name.into())
                .spawn_scoped(scope, move || work(inputs, output))?;
            lines.push((input, outputs));
        }
        let (mut items, mut sent) = (items.fuse(), 0);
        for taken in 0.. {
            for item in items.by_ref().take(taken + count * QUEUE_LEN - sent) {
                _ = lines[sent % count].0.send(item);
                sent += 1;
            }
            // A worker that has gone has panicked, which the scope passes on.
            let Some(Ok(result)) = (taken < sent).then(|| lines[taken % count].1.recv()) else {
                break;
            };
            if let Err(error) = consume(result) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    })
}

/// Takes `items` on another thread while this one consumes them.
///
/// The outer error is a failure to start that thread.
pub fn read_ahead<T: Send, E>(
    name: &str,
    size: u64,
    mut items: impl Iterator<Item = T> + Send,
    consume: impl FnMut(T) -> Result<(), E>,
) -> io::Result<Result<(), E>> {
    if size < MIN_BYTES_FOR_THREADS {
        return Ok(items.try_for_each(consume));
    }
    let (sender, receiver) = bounded(ITEMS_AHEAD);
    thread::scope(|scope| {
        let produce = move || _ = items.try_for_each(|item| sender.send(item));
        thread::Builder::new().name(name.into()).spawn_scoped(scope, produce)?;
        Ok(receiver.into_iter().try_for_each(consume))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_threads_sorts_alike() {
        let mut random = fastrand::Rng::with_seed(1);
        for threads in 1..=MAX_WORKERS {
            let mut items: Vec<_> = (0..1001).map(|_| random.u8(..)).collect();
            let expected: Vec<_> = itertools::sorted(items.clone()).collect();
            sort_on(threads, &mut items, &u8::cmp);
            assert_eq!(items, expected);
        }
    }

    #[test]
    fn results_keep_their_order_and_an_error_ends_even_endless_work() {
        for len in [0, 1, 7, 1000] {
            let mut doubled = Vec::new();
            let collect = |result| {
                doubled.push(result);
                Ok::<_, ()>(())
            };
            map_in_order(("test", 0), u64::MAX, 0..len, || |item| 2 * item, collect)
                .unwrap()
                .unwrap();
            assert!(doubled.into_iter().eq((0..len).map(|item| 2 * item)));
        }
        let stop = |result: u64| if result == 500 { Err(result) } else { Ok(()) };
        assert_eq!(
            map_in_order(("test", 0), u64::MAX, 0.., || |item| item, stop).unwrap(),
            Err(500)
        );
        assert_eq!(read_ahead("test", u64::MAX, 0.., stop).unwrap(), Err(500));
    }
}
