//! What becomes of stored writes at their providers.

use relayfile_fixtures::{Fault, Profile, Route};
use serde_json::Value;

use super::workspace;
use crate::scene::{Scene, files_below, numbered, wait_until};

const RECORD: &str = "linear/a.json";
const REASON: &str = "the provider refused the write";

/// A mirror in which one record has been edited and stored. Its op is pending.
fn edited() -> Scene {
    let scene = workspace(Profile::Go, &[(RECORD, "old"), ("other", "")]);
    scene.sync();
    scene.write(RECORD, "new");
    scene.sync();
    scene
}

fn failing(count: u64) -> impl Fn(&Value) -> bool {
    move |state| {
        state["outbox"]["failed"] == count && state["states"]["outboxNeedsAttention"] == (count > 0)
    }
}

#[test]
fn a_failure_shows_everywhere_and_across_a_restart_until_the_path_is_delivered() {
    let scene = edited();
    let daemon = scene.daemon(&[]);
    scene.service.end_op("/linear/a.json", "dead_lettered", false);
    daemon.wait_for_log(REASON);
    scene.wait_state("it is counted", failing(1));
    daemon.crash();

    scene.service.fail(Route::Op, Fault::refuse(503, "not now"));
    scene.run(&["flush"]).exits(0).says(REASON);
    assert_eq!(scene.state()["status"], "writeback-needs-attention");
    scene.run(&["status"]).says(RECORD).says(REASON);
    scene.run(&["status", RECORD]).says(REASON);
    scene.run(&["status", "linear"]).says("1 change below it");

    scene.service.clear_faults();
    scene.service.set_op_status("succeeded");
    scene.write(RECORD, "mended");
    scene.sync();
    assert!(failing(0)(&scene.state()));
    assert_eq!(files_below(&scene.path(".relay/outbox/attention")), [""; 0]);
}

#[test]
fn a_failed_delete_needs_attention_until_its_marker_is_removed() {
    let scene = edited();
    scene.service.end_op("/linear/a.json", "succeeded", false);
    scene.service.set_op_status("failed");
    scene.shell("rm linear/a.json");
    scene.sync().says("the service stored its delete");
    assert!(failing(1)(&scene.state()));
    scene.shell("rm .relay/outbox/attention/*");
    scene.sync();
    let state = scene.state();
    assert_eq!((&state["status"], &state["outbox"]["failed"]), (&"ready".into(), &1.into()));
    scene.shell("rm .relay/outbox/failed/*");
    scene.sync();
    assert!(failing(0)(&scene.state()));
}

#[test]
fn events_are_enough_for_a_token_that_may_not_read_operations() {
    for flag in ["--websocket=true", "--websocket=false"] {
        let mut scene = edited();
        scene.mirror.token = scene.service.scoped_token(&["fs:read", "fs:write"]);
        let _daemon = scene.daemon(&[flag, "--interval", "1s"]);
        scene.run(&["flush", "--delivered", "--timeout", "1s"]).exits(77).says("ops:read");
        scene.service.end_op("/linear/a.json", "dead_lettered", true);
        scene.wait_state("it is counted", failing(1));
        scene.service.end_op("/linear/a.json", "succeeded", true);
        scene.wait_state("its replay clears it", failing(0));
    }
}

#[test]
fn a_flush_waits_for_the_providers_only_when_asked_to() {
    let scene = edited();
    scene.run(&["flush"]).exits(0);
    scene.run(&["flush", "--delivered", "--timeout", "1s"]).exits(75).says(RECORD);
    scene.service.end_op("/linear/a.json", "canceled", false);
    scene.run(&["flush", "--delivered"]).exits(1).says("canceled");

    let _daemon = scene.daemon(&[]);
    scene.write(RECORD, "mended");
    let service = scene.service.handle();
    let mut questions = 0;
    scene.service.intercept(move |request| {
        questions += usize::from(request.route == Route::Op);
        service.set_op_status(if questions > 4 { "succeeded" } else { "running" });
        None
    });
    scene.run(&["flush", "--delivered"]).exits(0).says("taken every change");
}

#[test]
fn a_write_whose_reply_was_lost_is_found_in_the_list() {
    let scene = workspace(Profile::Go, &[("other", "")]);
    scene.sync();
    scene.service.set_op_status("dead_lettered");
    scene.service.fail_times(Route::Bulk, 1, Fault::DropAfter);
    scene.write(RECORD, "new");
    scene.run(&["flush", "--delivered"]).exits(1).says(REASON);
}

#[test]
fn a_large_upload_is_followed_in_pages_and_in_one_file() {
    let scene = workspace(Profile::Go, &[]);
    numbered(2500).for_each(|(name, bytes)| scene.write(&name, bytes));
    scene.sync();
    assert!(files_below(&scene.path(".relay")).len() < 10);
    scene.service.end_op("/d/7", "dead_lettered", false);
    scene.service.set_op_status("succeeded");
    scene.run(&["flush", "--delivered"]).exits(1).says("d/7").says("1 change;");
    assert!(scene.service.count(Route::Op) + scene.service.count(Route::Ops) < 30);
}

#[test]
fn without_a_list_the_questions_are_bounded_and_drafts_come_first() {
    let scene = workspace(Profile::Go, &[]);
    scene.service.fail(Route::Ops, Fault::refuse(404, "route not found"));
    scene.service.set_op_status("succeeded");
    numbered(600).for_each(|(name, bytes)| scene.write(&name, bytes));
    scene.write("a/draft.json", "{}");
    let _daemon = scene.daemon(&[]);
    scene.wait_state("the draft is delivered", |state| state["outbox"]["acked"] == 1);
    wait_until("the budget is spent", || scene.service.count(Route::Op) >= 64);
    assert!(scene.service.count(Route::Op) < 200);
    scene.service.set_op_status("dead_lettered");
    scene.run(&["flush", "--delivered"]).exits(1).says(REASON);
}

#[test]
fn without_a_list_a_run_of_failures_is_followed_to_its_end() {
    let scene = workspace(Profile::Go, &[]);
    scene.service.fail(Route::Ops, Fault::refuse(404, "route not found"));
    scene.service.set_op_status("dead_lettered");
    numbered(200).for_each(|(name, bytes)| scene.write(&name, bytes));
    let _daemon = scene.daemon(&[]);
    scene.wait_state("all are counted", failing(200));
}

#[test]
fn a_published_draft_that_its_provider_refuses_fails_like_any_other() {
    let scene = workspace(Profile::Go, &[(RECORD, "old")]);
    scene.once(&["--review"]).exits(0);
    scene.write("linear/draft.json", "{}");
    scene.run(&["publish"]).exits(0);
    scene.run(&["flush", "--delivered", "--timeout", "1s"]).exits(75);
    scene.service.end_op("/linear/draft.json", "dead_lettered", false);
    scene.run(&["flush", "--delivered"]).exits(1).says(REASON);
    assert_eq!(files_below(&scene.path(".relay/outbox/acked")), [""; 0]);
}
