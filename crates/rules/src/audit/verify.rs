//! Checks an export line by line, keeping only the head of each chain.

use std::collections::BTreeMap;

use super::chain::{ChainId, Checkpoint, Head, Line, Record, SignedCheckpoint};
use crate::digest::Digest;
use crate::signing::VerifyKeys;

/// Why an export failed verification.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Broken(String);

/// Returns `Broken` with the message unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(Broken(format!($($message)*)));
        }
    };
}

/// What a verified export contained.
#[derive(Debug, PartialEq, Eq)]
pub struct Summary {
    pub records: u64,
    pub chains: usize,
    pub held_checkpoints: usize,
    /// The held checkpoints that could not be checked, because retention has removed their records.
    pub expired_checkpoints: usize,
    /// Each chain that retention has cut, with the last position that it has removed.
    pub cuts: Vec<(ChainId, i64)>,
}

/// How far one chain has been read.
struct Progress {
    /// The position of the chain's first record in the export.
    first: i64,
    /// The hash that this record follows.
    first_prev_hash: Digest,
    head: Head,
    /// The last position that a checkpoint covers, or 0 until one does.
    covered: i64,
}

/// Verifies an export, one line at a time.
pub struct Verifier {
    keys: VerifyKeys,
    /// The chains, by workspace and then by name.
    chains: BTreeMap<String, BTreeMap<String, Progress>>,
    /// Checkpoints kept outside the export, each with whether the export has reached it.
    held: Vec<(Checkpoint, bool)>,
    /// The checkpoints found in the export itself.
    issued: Vec<Checkpoint>,
    records: u64,
    line: u64,
}

impl Verifier {
    pub fn new(keys: VerifyKeys) -> Self {
        Self {
            keys,
            chains: BTreeMap::new(),
            held: Vec::new(),
            issued: Vec::new(),
            records: 0,
            line: 0,
        }
    }

    /// Requires the export to agree with a checkpoint that was kept elsewhere. Call it before
    /// `read`.
    pub fn hold(&mut self, checkpoint: SignedCheckpoint) -> Result<(), Broken> {
        let opened = self.keys.open(&checkpoint.into());
        let checkpoint: Checkpoint =
            opened.map_err(|why| Broken(format!("a held checkpoint is not valid: {why}")))?;
        self.held.push((checkpoint, false));
        Ok(())
    }

    pub fn read(&mut self, line: &[u8]) -> Result<(), Broken> {
        self.line += 1;
        let line = line
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(line)
            .trim_ascii();
        if line.is_empty() {
            return Ok(());
        }

        let checked = match Line::parse(line) {
            Ok(Line::Record(record)) => self.check_record(&record),
            Ok(Line::Checkpoint(checkpoint)) => self.check_checkpoint(checkpoint),
            Err(error) => Err(Broken(format!(
                "neither a record nor a checkpoint ({error})"
            ))),
        };
        checked.map_err(|Broken(why)| Broken(format!("line {}: {why}", self.line)))
    }

    fn progress(&mut self, workspace_id: &str, chain: &str) -> Option<&mut Progress> {
        self.chains.get_mut(workspace_id)?.get_mut(chain)
    }

    fn check_record(&mut self, record: &Record) -> Result<(), Broken> {
        let Record {
            workspace_id,
            chain,
            position,
            prev_hash,
            hash,
            ..
        } = record;
        let name = format_args!("record {position} of {workspace_id}/{chain}");
        ensure!(
            *position > 0 && record.matches_its_hash(),
            "{name} was changed: it does not match its hash"
        );

        let head = Head {
            position: *position,
            hash: *hash,
        };
        let before = Head {
            position: position - 1,
            hash: *prev_hash,
        };
        if let Some(progress) = self.progress(workspace_id, chain) {
            let last = progress.head.position;
            ensure!(
                before.position == last,
                "{name} follows record {last}: records were removed or reordered"
            );
            ensure!(
                before == progress.head,
                "{name} does not continue record {last}: one of them was replaced"
            );
            progress.head = head;
        } else {
            ensure!(
                *position > 1 || *prev_hash == Digest::default(),
                "{name} does not start its chain"
            );
            let progress = Progress {
                first: *position,
                first_prev_hash: *prev_hash,
                head,
                covered: 0,
            };
            self.chains
                .entry(workspace_id.to_string())
                .or_default()
                .insert(chain.to_string(), progress);
        }

        for (held, reached) in &mut self.held {
            let Some(at_checkpoint) = [before, head]
                .into_iter()
                .find(|candidate| candidate.position == held.position)
            else {
                continue;
            };
            if held.id.workspace_id == *workspace_id && held.id.chain == *chain {
                ensure!(
                    at_checkpoint.hash == held.hash,
                    "{name} disagrees with the held checkpoint: the chain was rewritten"
                );
                *reached = true;
            }
        }

        self.records += 1;
        Ok(())
    }

    fn check_checkpoint(&mut self, signed: SignedCheckpoint) -> Result<(), Broken> {
        let opened = self.keys.open(&signed.into());
        let checkpoint: Checkpoint =
            opened.map_err(|why| Broken(format!("the checkpoint is not valid: {why}")))?;
        let Checkpoint {
            id,
            first,
            position,
            hash,
            ..
        } = &checkpoint;
        let Some(progress) = self.progress(&id.workspace_id, &id.chain) else {
            return Err(Broken(format!(
                "records {first} to {position} of {id} were removed"
            )));
        };

        let start = progress.first;
        let end = progress.head.position;
        ensure!(
            (start, end) == (*first, *position),
            "the checkpoint covers records {first} to {position} of {id}, \
             but the export has {start} to {end}"
        );
        ensure!(
            progress.head.hash == *hash,
            "record {end} of {id} disagrees with its checkpoint: the chain was rewritten"
        );
        if let Some(cut) = checkpoint.cut {
            ensure!(
                start > cut.position + 1 || progress.first_prev_hash == cut.hash,
                "record {start} of {id} does not continue from where retention cut the chain"
            );
        }
        ensure!(
            progress.covered == 0,
            "{id} has two checkpoints: the file is put together from several"
        );
        progress.covered = end;

        ensure!(
            self.issued
                .first()
                .is_none_or(|first| first.issued_at == checkpoint.issued_at),
            "the checkpoint of {id} is from another export than those before it"
        );
        self.issued.push(checkpoint);
        Ok(())
    }

    /// Checks that checkpoints cover every record, that no chain is missing, and that the export
    /// reached every held checkpoint.
    pub fn finish(mut self) -> Result<Summary, Broken> {
        let mut chains = 0;
        for (workspace_id, workspace_chains) in &self.chains {
            for (chain, progress) in workspace_chains {
                let from = progress.first.max(progress.covered + 1);
                let to = progress.head.position;
                ensure!(
                    from > to,
                    "records {from} to {to} of {workspace_id}/{chain} \
                     are not covered by a checkpoint"
                );
                chains += 1;
            }
        }

        if let Some(checkpoint) = self.issued.first() {
            let expected = checkpoint.chains;
            ensure!(
                chains == expected,
                "the export had {expected} chains, but the file has {chains} of them"
            );
        }

        // An export of one workspace need not reach the held checkpoints of others.
        let scope = self
            .issued
            .first()
            .and_then(|checkpoint| checkpoint.scope.clone());
        let mut held = std::mem::take(&mut self.held);
        held.retain(|(checkpoint, _)| {
            scope
                .as_ref()
                .is_none_or(|scope| *scope == checkpoint.id.workspace_id)
        });

        let cut_of = |issued: &Checkpoint| Some((issued.id.clone(), issued.cut?.position));
        let cuts = Vec::from_iter(self.issued.iter().filter_map(cut_of));
        let has_expired = |(checkpoint, reached): &mut (Checkpoint, bool)| {
            let is_cut = |(id, position): &(ChainId, i64)| {
                *id == checkpoint.id && checkpoint.position <= *position
            };
            !*reached && cuts.iter().any(is_cut)
        };
        let expired_checkpoints = held.extract_if(.., has_expired).count();

        match held.iter().find(|(_, reached)| !reached) {
            Some((checkpoint, _)) => Err(self.unreached(&checkpoint.id, checkpoint.position)),
            None => Ok(Summary {
                records: self.records,
                chains,
                held_checkpoints: held.len(),
                expired_checkpoints,
                cuts,
            }),
        }
    }

    /// Explains why the export never reached a held checkpoint.
    fn unreached(&mut self, id: &ChainId, position: i64) -> Broken {
        let why = match self.progress(&id.workspace_id, &id.chain) {
            None => {
                "has no record of that chain: it was removed, or left out by the export's dates"
                    .into()
            }
            Some(Progress { first, .. }) if position < *first => {
                format!("starts at record {first}; export from an earlier date")
            }
            Some(Progress { head, .. }) => {
                format!(
                    "ends at record {}: its tail was cut, or left out by `--to`",
                    head.position
                )
            }
        };
        Broken(format!(
            "a held checkpoint covers record {position} of {id}, but the export {why}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::Time;
    use crate::audit::ChainKeys;
    use crate::signing::test_keys;

    /// The record lines of a chain with these events, and its checkpoint.
    fn chain(
        workspace_id: &str,
        events: &[&str],
        chains: usize,
    ) -> (Vec<String>, SignedCheckpoint) {
        let id = ChainId::main(workspace_id);
        let keys = ChainKeys::new(&[[7; 32]]);
        let mut head = Head::default();
        let line = |event: &&str| {
            let link = keys.append(&id, &mut head, event.as_bytes());
            serde_json::to_string(&Record::new(&id, &link, event)).unwrap()
        };
        let lines = events.iter().map(line).collect();
        let checkpoint = Checkpoint {
            deployment: Uuid::nil(),
            id,
            first: 1,
            position: head.position,
            hash: head.hash,
            issued_at: Time::UNIX_EPOCH,
            scope: None,
            chains,
            cut: None,
        };
        (lines, test_keys(1).sign(&checkpoint).into())
    }

    fn export(workspace_id: &str, events: &[&str], chains: usize) -> Vec<String> {
        let (mut lines, checkpoint) = chain(workspace_id, events, chains);
        lines.push(serde_json::to_string(&checkpoint).unwrap());
        lines
    }

    fn verify(lines: &[String], held: Option<SignedCheckpoint>) -> Result<u64, String> {
        let mut verifier = Verifier::new(test_keys(1).verify_keys());
        if let Some(held) = held {
            verifier.hold(held).unwrap();
        }
        for line in lines {
            verifier.read(line.as_bytes()).map_err(|broken| broken.0)?;
        }
        let summary = verifier.finish().map_err(|broken| broken.0)?;
        Ok(summary.records)
    }

    #[test]
    fn removing_any_line_or_changing_any_byte_shows() {
        let lines = export("acme", &["a", "b", "c"], 1);
        assert_eq!(verify(&lines, None), Ok(3));
        for index in 0..lines.len() {
            let mut shorter = lines.clone();
            shorter.remove(index);
            assert!(verify(&shorter, None).is_err(), "line {index} removed");
            for at in 0..lines[index].len() {
                let mut changed = lines.clone();
                let original = &lines[index][at..=at];
                let replacement = if original == "1" { "2" } else { "1" };
                changed[index].replace_range(at..=at, replacement);
                assert!(verify(&changed, None).is_err(), "{}", changed[index]);
            }
        }
    }

    /// An export of four records without the first two, whose checkpoint says where it was cut.
    fn export_after_cut(cut: Head) -> Vec<String> {
        let (mut lines, whole) = chain("acme", &["a", "b", "c", "d"], 1);
        let checkpoint = Checkpoint {
            first: 3,
            cut: Some(cut),
            ..serde_json::from_str(&whole.checkpoint).unwrap()
        };
        let signed = SignedCheckpoint::from(test_keys(1).sign(&checkpoint));
        lines.drain(..2);
        lines.push(serde_json::to_string(&signed).unwrap());
        lines
    }

    #[test]
    fn a_signed_cut_excuses_only_the_checkpoints_before_it() {
        let held = |events: &[&str]| chain("acme", events, 1).1;
        let cut: Head = serde_json::from_str(&held(&["a", "b"]).checkpoint).unwrap();
        let export = export_after_cut(cut);
        assert_eq!(verify(&export, Some(held(&["a"]))), Ok(2));
        assert_eq!(verify(&export, Some(held(&["a", "b"]))), Ok(2));
        for other in [
            &["a", "x"][..],
            &["a", "b", "x"],
            &["a", "b", "c", "d", "e"],
        ] {
            assert!(verify(&export, Some(held(other))).is_err(), "{other:?}");
        }
        assert!(verify(&export[1..], None).is_err());

        let elsewhere = Head {
            hash: Digest::default(),
            ..cut
        };
        let error = verify(&export_after_cut(elsewhere), None).unwrap_err();
        assert!(error.contains("where retention cut"), "{error}");
    }

    #[test]
    fn a_whole_chain_cannot_be_left_out() {
        let both = [export("acme", &["a"], 2), export("globex", &["b"], 2)];
        assert_eq!(verify(&both.concat(), None), Ok(2));
        assert!(verify(&both[0], None).unwrap_err().contains("had 2 chains"));
    }

    #[test]
    fn a_held_checkpoint_shows_a_chain_that_was_cut_or_rewritten_and_signed_again() {
        let held = || Some(chain("acme", &["a", "b"], 1).1);
        assert_eq!(verify(&export("acme", &["a", "b", "c"], 1), held()), Ok(3));
        assert!(
            verify(&export("acme", &["a"], 1), held())
                .unwrap_err()
                .contains("tail was cut")
        );
        assert!(
            verify(&export("acme", &["a", "x", "c"], 1), held())
                .unwrap_err()
                .contains("rewritten")
        );
    }
}
