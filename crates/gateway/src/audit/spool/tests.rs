//! Tests of the spool when it is full, when the disk fails, and after crashes.

use std::io::Write;

use super::*;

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

    spool.append(b"result\n");
    let expected = [b"123456789\n".repeat(90), b"result\n".to_vec()].concat();
    assert_eq!(drain(&spool), (expected, 0));
    assert!(spool.admit(b"again\n").is_ok());
}

#[test]
fn a_line_lands_in_the_segment_that_was_named_whoever_flushes_it() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::open(directory.path(), 1000).unwrap();
    for number in 0..20 {
        let intent = format!("intent {number:02}\n");
        let segment = spool.admit(intent.as_bytes()).unwrap();
        spool.append(b"another call's result\n");
        let contents = std::fs::read_to_string(&segment.path).unwrap();
        assert!(contents.contains(&intent));
    }
    assert!(directory.path().read_dir().unwrap().count() > 5);
}

#[test]
fn what_the_disk_refuses_is_kept_and_stops_admission_until_it_is_written() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::open(directory.path(), 1000).unwrap();
    let read_only = File::open(&spool.admit(b"intent\n").unwrap().path).unwrap();
    let writable = spool.queue.lock().file.replace(read_only);
    assert!(spool.flush().is_err());
    spool.append(b"not sent\n");
    assert!(matches!(spool.admit(b"refused\n"), Err(SpoolError::Io(_))));

    spool.queue.lock().file = writable;
    spool.admit(b"again\n").unwrap();
    assert_eq!(drain(&spool).0, b"intent\nnot sent\nagain\n");
}

#[test]
fn a_crashed_run_is_shipped_without_its_torn_line_and_reported_as_over() {
    let directory = tempfile::tempdir().unwrap();
    let crashed = Spool::open(directory.path(), 160).unwrap();
    crashed.append(b"first event\n");
    let segment = crashed.admit(b"second\n").unwrap();
    crashed.flush().unwrap();
    File::options()
        .append(true)
        .open(&segment.path)
        .unwrap()
        .write_all(b"third ev")
        .unwrap();

    let spool = Spool::open(directory.path(), 160).unwrap();
    spool.append(b"new run\n");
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
            first.append(b"intent\n");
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
        let path = crashed.admit(LINES).unwrap().path.clone();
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
    let path = spool.admit(b"lost\n").unwrap().path.clone();
    spool.flush().unwrap();
    std::fs::remove_file(path).unwrap();
    assert_eq!(drain(&spool).0, b"");

    spool.append(b"later\n");
    let batch = spool.next_batch(false).unwrap().unwrap();
    assert_eq!((batch.offset, &*batch.lines), (5, &b"later\n"[..]));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_gets_back_the_space_of_the_open_file() {
    let directory = tempfile::tempdir().unwrap();
    let spool = Spool::open(directory.path(), 1000).unwrap();
    let first = spool.admit(b"fills the disk\n").unwrap();
    spool.flush().unwrap();
    spool.queue.lock().file = Some(File::options().write(true).open("/dev/full").unwrap());
    spool.append(b"waits\n");
    assert!(spool.is_stuck());

    assert_eq!(drain(&spool).0, b"fills the disk\nwaits\n");
    assert!(!first.path.exists() && spool.has_room());
}
