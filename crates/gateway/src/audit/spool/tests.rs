//! Tests of the spool when it is full, when the disk fails, and after crashes.

use std::fs::File;
use std::io::Write;
use std::pin::pin;

use futures_util::FutureExt;
use tokio_util::task::AbortOnDropHandle;

use super::*;

/// Stages a line and flushes it, as the writer's thread would.
fn write(spool: &Spool, line: &[u8]) {
    spool.stage(line);
    spool.flush().ok();
}

/// The file that the next line goes to.
fn open_path(spool: &Spool) -> PathBuf {
    spool.files.lock().open.path.clone()
}

/// Ships everything, and returns the lines and how many runs were reported as over.
fn drain(spool: &Spool) -> (Vec<u8>, usize) {
    let mut lines = Vec::new();
    let mut ended = 0;
    while let Some(batch) = spool.next_batch(false).unwrap() {
        lines.extend_from_slice(&batch.lines);
        ended += usize::from(batch.last);
        spool.acknowledge(&batch).unwrap();
    }
    (lines, ended)
}

#[test]
fn at_nine_tenths_only_results_are_taken_until_it_is_shipped() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::open(directory.path(), 1000).unwrap();
    let admitted = std::iter::from_fn(|| spool.admit(b"123456789\n").ok()).count();
    assert_eq!(admitted, 90);

    write(&spool, b"result\n");
    let expected = [b"123456789\n".repeat(90), b"result\n".to_vec()].concat();
    assert_eq!(drain(&spool), (expected, 0));
    assert!(spool.admit(b"again\n").is_ok());
}

#[tokio::test]
async fn a_line_is_in_a_file_once_its_wait_ends_and_a_slow_disk_blocks_no_caller() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Arc::new(Spool::open(directory.path(), 1 << 20).unwrap());
    let _writer = AbortOnDropHandle::new(tokio::spawn(run_writer(spool.clone())));
    let path = open_path(&spool);

    // While the files are locked, as they are during a write, callers still get their answers.
    let slow_disk = spool.files.lock();
    let line = spool.admit(b"intent\n").unwrap();
    spool.append(b"refusal\n");
    assert_eq!((spool.has_room(), spool.unshipped_bytes()), (true, 15));
    let mut waiting = pin!(spool.written(line));
    for _ in 0..3 {
        assert!(waiting.as_mut().now_or_never().is_none());
    }
    drop(slow_disk);

    waiting.await.unwrap();
    assert_eq!(std::fs::read(path).unwrap(), b"intent\nrefusal\n");
    spool.synced(line).await.unwrap();
}

#[tokio::test]
async fn the_wait_for_a_line_fails_if_the_disk_refuses_it() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Arc::new(Spool::open(directory.path(), 1000).unwrap());
    let _writer = AbortOnDropHandle::new(tokio::spawn(run_writer(spool.clone())));
    let read_only = File::open(open_path(&spool)).unwrap();
    let writable = spool.files.lock().file.replace(read_only);
    let line = spool.admit(b"intent\n").unwrap();
    assert!(matches!(spool.written(line).await, Err(SpoolError::Io(_))));

    spool.files.lock().file = writable;
    spool.catch_up().await;
    assert!(spool.has_room());
}

#[test]
fn what_the_disk_refuses_is_kept_and_stops_admission_until_it_is_written() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::open(directory.path(), 1000).unwrap();
    spool.admit(b"intent\n").unwrap();
    let read_only = File::open(open_path(&spool)).unwrap();
    let writable = spool.files.lock().file.replace(read_only);
    assert!(spool.flush().is_err());
    write(&spool, b"not sent\n");
    assert!(matches!(spool.admit(b"refused\n"), Err(SpoolError::Io(_))));

    spool.files.lock().file = writable;
    spool.flush().unwrap();
    spool.admit(b"again\n").unwrap();
    assert_eq!(drain(&spool).0, b"intent\nnot sent\nagain\n");
}

#[test]
fn a_crashed_run_is_shipped_without_its_torn_line_and_reported_as_over() {
    let directory = tempfile::tempdir().unwrap();
    let crashed = Spool::open(directory.path(), 160).unwrap();
    write(&crashed, b"first event\n");
    let path = open_path(&crashed);
    crashed.admit(b"second\n").unwrap();
    crashed.flush().unwrap();
    File::options()
        .append(true)
        .open(path)
        .unwrap()
        .write_all(b"third ev")
        .unwrap();

    let spool = Spool::open(directory.path(), 160).unwrap();
    write(&spool, b"new run\n");
    assert_eq!(
        drain(&spool),
        (b"first event\nsecond\nnew run\n".to_vec(), 1)
    );
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_crashed_run_is_reported_as_over_wherever_the_next_run_crashes_in_shipping_it() {
    for has_marked_its_end in [false, true] {
        for batches_before_the_crash in 0.. {
            let directory = tempfile::tempdir().unwrap();
            let first = Spool::open(directory.path(), 1000).unwrap();
            write(&first, b"intent\n");
            if has_marked_its_end {
                first.mark_end().unwrap();
            }

            let second = Spool::open(directory.path(), 1000).unwrap();
            for _ in 0..batches_before_the_crash {
                let batch = second.next_batch(false).unwrap().unwrap();
                second.acknowledge(&batch).unwrap();
            }
            let was_about_to_report = second.next_batch(false).unwrap().unwrap().last;

            let third = Spool::open(directory.path(), 1000).unwrap();
            let (_, ended_runs) = drain(&third);
            assert_eq!(ended_runs, 2, "after {batches_before_the_crash} batches");
            if was_about_to_report {
                break;
            }
        }
    }
}

/// Ships everything, and returns how many bytes of the given run Flightdeck would find missing.
fn missing_bytes(spool: &Spool, boot: Uuid) -> u64 {
    let mut stored = 0;
    let mut missing = 0;
    while let Some(batch) = spool.next_batch(false).unwrap() {
        if batch.boot == boot {
            missing += batch.offset.saturating_sub(stored);
            stored = stored.max(batch.offset + batch.lines.len() as u64);
        }
        spool.acknowledge(&batch).unwrap();
    }
    missing
}

#[test]
fn whatever_is_cut_from_an_earlier_run_shows_as_missing() {
    const LINES: &[u8] = b"first\nsecond\n";
    for (kept, missing) in [
        (Some(13), 0),
        (Some(9), 7),
        (Some(6), 7),
        (Some(0), 13),
        (None, 13),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let crashed = Spool::open(directory.path(), 1000).unwrap();
        let path = open_path(&crashed);
        crashed.admit(LINES).unwrap();
        crashed.flush().unwrap();
        crashed.mark_end().unwrap();
        match kept {
            Some(length) => std::fs::write(path, &LINES[..length]).unwrap(),
            None => std::fs::remove_file(path).unwrap(),
        }
        let spool = Spool::open(directory.path(), 1000).unwrap();
        assert_eq!(missing_bytes(&spool, crashed.boot), missing, "{kept:?}");
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }
}

#[test]
fn a_file_that_is_deleted_under_a_running_gateway_shows_as_missing_and_blocks_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::open(directory.path(), 1000).unwrap();
    let path = open_path(&spool);
    spool.admit(b"lost\n").unwrap();
    spool.flush().unwrap();
    std::fs::remove_file(path).unwrap();
    assert_eq!(drain(&spool).0, b"");

    write(&spool, b"later\n");
    let batch = spool.next_batch(false).unwrap().unwrap();
    assert_eq!((batch.offset, &*batch.lines), (5, &b"later\n"[..]));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_gets_back_the_space_of_the_open_file() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::open(directory.path(), 1000).unwrap();
    let first = open_path(&spool);
    spool.admit(b"fills the disk\n").unwrap();
    spool.flush().unwrap();
    spool.files.lock().file = Some(File::options().write(true).open("/dev/full").unwrap());
    write(&spool, b"waits\n");
    assert!(spool.is_stuck());

    assert_eq!(drain(&spool).0, b"fills the disk\nwaits\n");
    assert!(!first.exists() && spool.has_room());
}

#[tokio::test(start_paused = true)]
async fn a_write_that_hangs_ends_the_waits_and_stops_admission_until_it_returns() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::open(directory.path(), 1000).unwrap();
    let line = spool.admit(b"intent\n").unwrap();
    spool
        .staging
        .lock()
        .begin_flush(&mut spool.files.lock().unwritten);

    let waited = tokio::select! {
        waited = spool.written(line) => waited,
        () = spool.watch_for_hangs() => unreachable!(),
    };
    assert!(waited.unwrap_err().to_string().contains("has not answered"));
    assert!(spool.is_stuck() && spool.admit(b"refused\n").is_err());

    spool.flush().unwrap();
    assert!(spool.has_room());
    assert_eq!(drain(&spool).0, b"intent\n");
}
