//! Nothing in the console moves under a pointer or a finger, and a button acts once, on what was read.
//!
//! The scenarios are in `tests/interop/node/steady_*.mjs`.

use crate::harness::*;

async fn play(scenario: &str, flags: &[&str]) {
    let settings = json!({ "approval.required-tools": "refund*" });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let mut command = node("steady_console.mjs");
    command.arg("--scenario").arg(scenario).args(flags);
    command.arg("--chromium").arg(tool("chromium/bin/chromium"));
    command.arg("--flightdeck").arg(&arrestor.flightdeck.url);
    command.arg(format!(
        "--token={}",
        arrestor.secrets["ARRESTOR_OWNER_TOKEN"]
    ));
    command.arg("--gateway").arg(&arrestor.gateways[0].url);
    command.arg("--key").arg(ACME_KEY);
    let outcome = run(&mut command).await;
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
}

/// Makes two tests of each scenario: one with a mouse, and one on a phone's touch screen.
macro_rules! scenarios {
    ($($name:ident: $scenario:literal,)*) => {$(
        mod $name {
            #[tokio::test]
            async fn on_a_desktop() {
                super::play($scenario, &[]).await;
            }

            #[tokio::test]
            async fn on_a_phone() {
                super::play($scenario, &["--phone"]).await;
            }
        }
    )*};
}

scenarios! {
    a_new_call_appears_below_the_one_being_read: "newCall",
    pressing_approve_twice_approves_one_call: "approveTwice",
    a_call_that_ends_elsewhere_keeps_its_place: "endedElsewhere",
    a_lost_race_names_the_call_and_its_ending: "lostRace",
    a_held_enter_approves_one_call: "keyboard",
    presses_during_a_slow_answer_do_nothing: "slowAnswer",
    a_late_refresh_does_not_reopen_a_decided_call: "lateRefresh",
    the_stale_banner_and_the_pending_badge_move_nothing: "bannerAndBadge",
    a_full_page_announces_a_new_call: "fullPage",
    pressing_revive_twice_revives_one_session: "reviveTwice",
    pressing_kill_twice_does_not_revive: "killTwice",
    the_sessions_keep_their_order: "resortedSessions",
    the_overview_keeps_its_order: "resortedOverview",
    a_kill_by_id_leaves_the_list_in_place: "killById",
    a_kill_from_elsewhere_puts_no_revive_under_the_pointer: "killedElsewhere",
    a_timeline_pauses_while_it_is_read: "timelineBeingRead",
    pressing_delete_twice_deletes_one_entry: "deleteTwice",
    a_button_that_has_just_appeared_ignores_a_press: "disableTwice",
    a_caller_is_paused_and_resumed: "pauseAndResume",
}
