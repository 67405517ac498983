//! People at the console, in a real browser and behind a real nginx.
//!
//! The scenarios are in `tests/interop/node/console/`.

use crate::harness::*;

async fn play(scenario: &str, flags: &[&str]) {
    let settings = json!({ "approval.required-tools": "refund*" });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let mut command = node("console/play.mjs");
    command.arg("--scenario").arg(scenario).args(flags);
    command.arg("--chromium").arg(tool("chromium/bin/chromium"));
    command.arg("--flightdeck").arg(&arrestor.flightdeck.url);
    command.arg(format!(
        "--token={}",
        arrestor.secrets["ARRESTOR_OWNER_TOKEN"]
    ));
    command.arg("--gateway").arg(&arrestor.gateways[0].url);
    command.arg("--key").arg(ACME_KEY);
    command.arg("--upstream").arg(&arrestor.upstream.url);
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

// An engineer on call.
scenarios! {
    a_page_stays_live_or_says_that_it_is_paused: "staysLive",
    sessions_and_failed_calls_are_found_by_searching: "searches",
    an_unknown_id_is_looked_up_and_confirmed_before_its_kill: "killsById",
    a_loop_is_one_block_whose_rows_open_to_their_reason: "explainsLoop",
    an_outage_is_shown_and_each_action_says_whether_it_happened: "survivesOutage",
    an_action_without_an_answer_is_called_off: "givesUpOnSlowAction",
    the_audit_is_filtered_and_exported_as_filtered: "searchesAudit",
    the_keyboard_alone_finds_and_kills_a_session: "usesKeyboardAlone",
}

// A reviewer.
scenarios! {
    scroll_selection_focus_and_draft_outlast_a_refresh: "keepsPlace",
    the_queue_and_the_history_say_what_became_of_each_call: "seesEndings",
    arguments_are_readable_in_any_script_and_at_any_length: "readsArguments",
}

// An admin.
scenarios! {
    a_workspace_is_set_up_without_a_terminal: "setsUpWithoutTerminal",
    a_change_lands_in_the_workspace_that_its_page_names: "staysInWorkspace",
    a_stale_save_is_a_conflict_that_loses_nothing: "meetsAnotherAdmin",
    adding_a_provider_overwrites_none_and_a_key_can_be_removed: "editsProviders",
    a_price_list_is_tried_and_imported: "importsPrices",
    settings_and_rules_are_tried_before_they_are_saved: "triesBeforeSaving",
    what_has_failed_or_run_out_shows_as_such: "seesState",
    slips_in_names_and_dates_are_refused_at_their_fields: "isKeptFromSlips",
    captured_content_is_read_on_record_and_erased: "readsAndErasesContent",
}

// What a person does before the page's script has arrived counts as if it had been there.
scenarios! {
    an_early_filter_is_kept_and_checked: "filtersEarly",
    an_early_edit_overwrites_no_other_admins: "editsEarly",
    early_typing_and_scrolling_are_kept_while_the_buttons_wait: "connectsEarly",
}

// Every page fits its screen, keeps markup as text and passes axe-core.
scenarios! {
    every_empty_page_is_sound: "everyEmptyPage",
    every_full_page_is_sound: "everyFullPage",
}

// Nothing moves under a pointer or a finger, and a button acts once, on what was read.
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
    a_kill_from_elsewhere_puts_no_revive_under_the_pointer: "killedElsewhere",
}
