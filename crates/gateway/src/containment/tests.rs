//! Tests of how the containment state survives restarts, crashes and damaged files.

use std::fs;

use arrestor_rules::revocations::{KillSource, SessionState};
use chrono::TimeDelta;
use tempfile::TempDir;
use uuid::Uuid;

use super::*;

const OPERATOR_KILLS: i64 = 3;

fn open(home: &TempDir) -> DataDir {
    let fleet_token = "a-fleet-token-of-enough-length".parse().unwrap();
    DataDir::open(home.path(), &fleet_token).unwrap()
}

fn page_with_kill(version: i64) -> Page {
    let kill = Some(Kill {
        source: KillSource::Operator,
        expires_at: None,
        interrupts: false,
        message: None,
    });
    let entry = Entry::Session {
        workspace_id: "acme".into(),
        session_id: SessionId::parse(format!("run-{version}")).unwrap(),
        state: SessionState {
            kill,
            ..SessionState::default()
        },
    };
    Page {
        position: Position {
            deployment: Uuid::nil(),
            epoch: 1,
            version,
            stamp: None,
        },
        since: version - 1,
        since_stamp: None,
        more: false,
        issued_at: Utc::now(),
        nonce: String::new(),
        entries: vec![entry],
    }
}

/// Leaves a journal with a line for each of the operator's kills, and then one for an auto-kill.
fn run_once(data_dir: &DataDir) {
    let containment = Containment::restore(data_dir);
    for version in 1..=OPERATOR_KILLS {
        containment.apply(page_with_kill(version));
        containment.save().unwrap();
    }
    containment.auto_kill(AutoKill {
        workspace_id: "acme".into(),
        session_id: SessionId::parse("runaway").unwrap(),
        generation: 0,
        expires_at: Utc::now() + TimeDelta::hours(1),
        reason: String::new(),
        gateway: String::new(),
    });
    containment.save().unwrap();
}

fn reads_as_complete(data_dir: &DataDir) -> bool {
    Journal::new(data_dir).read().state.complete
}

#[test]
fn every_cut_and_every_changed_byte_of_either_file_is_noticed() {
    let home = TempDir::new().unwrap();
    let data_dir = open(&home);
    run_once(&data_dir);
    for path in [data_dir.revocations(), data_dir.revocations_summary()] {
        let whole = fs::read(&path).unwrap();
        for offset in 0..whole.len() {
            fs::write(&path, &whole[..offset]).unwrap();
            assert!(!reads_as_complete(&data_dir), "{path:?} cut at {offset}");
            let mut changed = whole.clone();
            changed[offset] ^= 0x10;
            fs::write(&path, changed).unwrap();
            assert!(
                !reads_as_complete(&data_dir),
                "{path:?} changed at {offset}"
            );
        }
        fs::write(&path, whole).unwrap();
        assert!(reads_as_complete(&data_dir));
    }
}

#[test]
fn a_line_that_a_crash_has_torn_is_no_damage() {
    let home = TempDir::new().unwrap();
    let data_dir = open(&home);
    run_once(&data_dir);
    let whole = fs::read(data_dir.revocations()).unwrap();
    fs::write(data_dir.revocations(), [&whole, &whole[..20]].concat()).unwrap();
    assert!(reads_as_complete(&data_dir));
}

#[test]
fn a_damaged_list_keeps_its_auto_kills_and_stays_incomplete_until_flightdeck_has_answered() {
    let home = TempDir::new().unwrap();
    let data_dir = open(&home);
    run_once(&data_dir);
    let whole = fs::read_to_string(data_dir.revocations()).unwrap();
    let second_line = whole.lines().nth(1).unwrap();
    fs::write(
        data_dir.revocations(),
        whole.replace(second_line, "damaged"),
    )
    .unwrap();

    for _restart in 0..2 {
        let containment = Containment::restore(&data_dir);
        assert!(!containment.is_complete());
        assert_eq!(containment.position().unwrap().version, 1);
        assert_eq!(containment.unreported(10).len(), 1);
    }
    let containment = Containment::restore(&data_dir);
    containment.apply(page_with_kill(OPERATOR_KILLS));
    containment.save().unwrap();
    assert!(reads_as_complete(&data_dir));
}

#[test]
fn a_kill_that_could_not_be_saved_keeps_the_next_run_from_trusting_the_file() {
    let home = TempDir::new().unwrap();
    let data_dir = open(&home);
    run_once(&data_dir);
    // A rewrite starts with a file of this name.
    fs::create_dir(data_dir.revocations().with_extension("new")).unwrap();

    let containment = Containment::restore(&data_dir);
    assert!(containment.save().is_err());
    assert!(reads_as_complete(&data_dir));
    containment.apply(page_with_kill(OPERATOR_KILLS + 1));
    assert!(containment.save().is_err());
    assert!(!reads_as_complete(&data_dir));
}

#[test]
fn a_list_that_was_fetched_with_other_kinds_of_stop_stays_in_force_and_is_read_again() {
    let home = TempDir::new().unwrap();
    let data_dir = open(&home);
    run_once(&data_dir);
    let mut file = summary::SummaryFile::new(&data_dir);
    let saved = file.read().unwrap().unwrap();
    file.write(&Summary {
        kinds_of_stop: saved.kinds_of_stop ^ 1,
        ..saved
    })
    .unwrap();

    for _restart in 0..2 {
        let containment = Containment::restore(&data_dir);
        assert!(containment.is_complete());
        assert_eq!(containment.entries().len(), OPERATOR_KILLS as usize);
        assert_eq!(containment.position().unwrap().version, 0);
    }
}

#[test]
fn a_fast_clock_under_the_first_release_ends_no_kill_at_the_upgrade() {
    let home = TempDir::new().unwrap();
    let data_dir = open(&home);
    run_once(&data_dir);
    fs::remove_file(data_dir.revocations_summary()).unwrap();
    let journal = fs::File::open(data_dir.revocations()).unwrap();

    // The auto-kill lasts an hour, and that release saved the time by its own clock.
    journal
        .set_modified((Utc::now() + TimeDelta::minutes(90)).into())
        .unwrap();
    assert_eq!(Containment::restore(&data_dir).unreported(10).len(), 1);

    // A clock that was further off is put right by the first poll, and nothing is forgotten before that.
    fs::remove_file(data_dir.revocations_summary()).unwrap();
    let journal = fs::File::open(data_dir.revocations()).unwrap();
    journal
        .set_modified((Utc::now() + TimeDelta::days(1)).into())
        .unwrap();
    let containment = Containment::restore(&data_dir);
    containment
        .clock
        .set(Utc::now(), tokio::time::Instant::now());
    assert_eq!(containment.unreported(10).len(), 1);
}
