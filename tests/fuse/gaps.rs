//! Files that are listed and not fetched yet.

use std::fs;
use std::process::Command;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::mount::MsFlags;
use nix::sys::signal::Signal;
use relayfile_fixtures::{Fault, Gate, Profile, Request, Route, workspace};

use super::{Beneath, mount, needs_fuse, unfetched, waits_on_mount};
use crate::scene::{Process, ROOT, Scene, require, wait_until};

/// Starts a script in the mount, and returns once it is in a call that waits there.
fn waiting(scene: &Scene, script: &str) -> Process {
    let script = format!("cd \"$0\"; ls > /dev/null; echo started >&2; {script}");
    let process = Process::spawn(Command::new("sh").args(["-ec", &script]).arg(&scene.dir));
    process.wait_for_log("started");
    // A call that is answered at once is not seen this many times in a row.
    let mut sightings = 0;
    wait_until("the call waits", || {
        sightings = if waits_on_mount(&process) { sightings + 1 } else { 0 };
        sightings == 5
    });
    process
}

fn rename(scene: &Scene, from: &str, to: &str, flags: RenameFlags) -> nix::Result<()> {
    renameat2(AT_FDCWD, &scene.path(from), AT_FDCWD, &scene.path(to), flags)
}

#[test]
fn the_whole_tree_is_there_before_any_file_is() {
    needs_fuse!();
    let (scene, _gate) = unfetched(&[("a.md", "one"), ("deep/er/b.md", "three")]);
    let _daemon = mount(&scene, &[]);
    assert_eq!(scene.shell("stat -c %s deep/er/b.md; [ ! -e deep/none ]").stdout, "5\n");
    assert_eq!(scene.files(), ["a.md", "deep/er/b.md"]);
    scene.write("new.md", "early");
    assert!(!scene.is_ready());
    scene.wait_remote("new.md", "early");
}

#[test]
fn a_file_reads_exactly_though_its_listed_size_was_wrong() {
    needs_fuse!();
    for listed in [3, 9000] {
        let (scene, gate) = unfetched(&[("read.md", "0123456789"), ("appended.md", "0123456789")]);
        let lie = move |text: &str| text.replace(r#""size":10"#, &format!(r#""size":{listed}"#));
        scene.service.fail(Route::Tree, Fault::rewrite(lie));
        let _daemon = mount(&scene, &[]);
        assert_eq!(fs::metadata(scene.path("read.md")).unwrap().len(), listed);
        let reader = waiting(&scene, "exec 3< read.md; stat -L -c %s /dev/fd/3; cat <&3");
        let appender = waiting(&scene, "printf ab >> appended.md; cat appended.md");
        gate.open();
        assert_eq!(reader.wait().exits(0).stdout, "10\n0123456789");
        assert_eq!(appender.wait().exits(0).stdout, "0123456789ab");
    }
}

#[test]
fn a_file_that_does_not_arrive_is_an_error_and_never_empty() {
    needs_fuse!();
    let (scene, gate) = unfetched(&[("a.md", "content")]);
    let _daemon = mount(&scene, &["--timeout", "1s"]);
    assert_eq!(fs::read(scene.path("a.md")).unwrap_err().raw_os_error(), Some(libc::EIO));
    gate.open();
    scene.wait_local("a.md", "content");
}

#[test]
fn a_waiting_call_ends_on_a_signal_and_holds_up_no_other() {
    needs_fuse!();
    let (scene, _gate) = unfetched(&[("a.md", "content")]);
    let _daemon = mount(&scene, &["--timeout", "1h"]);
    // More than there are threads to take the kernel's requests.
    let readers: Vec<_> = (0..6).map(|_| waiting(&scene, "exec cat a.md")).collect();
    scene.shell("echo local > b.md; cat b.md .relay/state.json; ls -l");
    for reader in readers {
        assert_eq!(reader.stop().code, None);
    }
}

#[test]
fn a_childs_exit_does_not_fail_a_waiting_call() {
    needs_fuse!();
    let (scene, gate) = unfetched(&[("a.md", "content\n")]);
    let _daemon = mount(&scene, &[]);
    let mut reader = waiting(&scene, "trap : CHLD; read -r line < a.md; echo $line");
    reader.signal(Signal::SIGCHLD);
    scene.shell("cat .relay/state.json");
    gate.open();
    assert_eq!(reader.wait().exits(0).stdout, "content\n");
}

#[test]
fn suspending_a_caller_does_not_fail_its_waiting_call() {
    needs_fuse!();
    let (scene, gate) = unfetched(&[("a.md", "content")]);
    let _daemon = mount(&scene, &[]);
    let mut reader = waiting(&scene, "exec cat a.md");
    reader.signal(Signal::SIGSTOP);
    scene.shell("cat .relay/state.json");
    reader.signal(Signal::SIGCONT);
    gate.open();
    assert_eq!(reader.wait().exits(0).stdout, "content");
}

#[test]
fn what_is_on_disk_reads_at_once_while_even_the_listing_hangs() {
    needs_fuse!();
    let scene = Scene::with(&[("remote.md", "")]);
    scene.write("local.md", "here");
    scene.service.fail_when(|_| true, Fault::Hang(Gate::default()));
    let daemon = mount(&scene, &["--timeout", "1h"]);
    let looking = Process::spawn(Command::new("stat").arg(scene.path("remote.md")));
    wait_until("the lookup waits", || waits_on_mount(&looking));
    assert_eq!(scene.shell("stat . > /dev/null; cat local.md").stdout, "here");
    let _creating = Process::spawn(Command::new("mkdir").arg(scene.path("new")));
    scene.shell("ls .relay; cat .relay/state.json local.md");
    daemon.stop();
    looking.wait().exits(1).says("Input/output error");
}

#[test]
fn removing_emptying_and_renaming_need_no_fetch_and_survive_a_crash() {
    needs_fuse!();
    let names = ["removed", "rewritten", "truncated", "moved", "replaced", "dir/sub/inner"];
    let (scene, gate) = unfetched(&names.map(|name| (name, name)));
    let daemon = mount(&scene, &[]);
    scene.shell("find . > /dev/null");
    scene.service.set_online(false);
    scene.shell("rm removed; printf new > rewritten; mv moved there; printf mine > tmp; mv tmp replaced; mv dir other");
    nix::unistd::truncate(&scene.path("truncated"), 0).unwrap();
    let expected = [
        ("other/sub/inner", "dir/sub/inner"),
        ("replaced", "mine"),
        ("rewritten", "new"),
        ("there", "moved"),
        ("truncated", ""),
    ];
    assert_eq!(scene.files(), expected.map(|(name, _)| name));

    daemon.crash();
    scene.service.set_online(true);
    gate.open();
    let _daemon = mount(&scene, &[]);
    expected.iter().for_each(|(name, text)| scene.wait_remote(name, text));
    wait_until("the old names are gone", || scene.remote_files() == expected.map(|(name, _)| name));
    scene.assert_mirrored();
    assert!(scene.conflict_copies().is_empty());
}

#[test]
fn a_gap_can_replace_or_swap_with_any_file() {
    needs_fuse!();
    let (scene, gate) = unfetched(&["a", "b", "c", "d", "e"].map(|name| (name, name)));
    let _daemon = mount(&scene, &[]);
    scene.write("local", "local");
    scene.wait_remote("local", "local");
    assert_eq!(
        rename(&scene, "local", "a", RenameFlags::RENAME_NOREPLACE),
        Err(nix::Error::EEXIST)
    );
    rename(&scene, "a", "b", RenameFlags::RENAME_EXCHANGE).unwrap();
    rename(&scene, "c", "local", RenameFlags::empty()).unwrap();
    rename(&scene, "d", "e", RenameFlags::empty()).unwrap();
    gate.open();
    let expected = [("a", "b"), ("b", "a"), ("e", "d"), ("local", "c")];
    for (name, text) in expected {
        assert_eq!(scene.read(name).unwrap(), text, "{name}");
        scene.wait_remote(name, text);
    }
    wait_until("the old names are gone", || scene.remote_files() == expected.map(|(name, _)| name));
}

#[test]
fn a_directory_of_gaps_is_not_empty() {
    needs_fuse!();
    let (scene, _gate) = unfetched(&[("dir/a.md", "one")]);
    let _daemon = mount(&scene, &[]);
    fs::create_dir(scene.path("empty")).unwrap();
    assert_eq!(
        fs::remove_dir(scene.path("dir")).unwrap_err().raw_os_error(),
        Some(libc::ENOTEMPTY)
    );
    assert_eq!(rename(&scene, "empty", "dir", RenameFlags::empty()), Err(nix::Error::ENOTEMPTY));
    scene.shell("rm -r dir; [ ! -e dir ]");
    wait_until("the service has lost the file", || scene.remote_files().is_empty());
}

#[test]
fn linking_or_changing_the_mode_of_a_gap_fetches_it() {
    if !crate::scene::require_abilities(&["links"]) {
        return;
    }
    needs_fuse!();
    let (scene, gate) = unfetched(&[("a", "one"), ("b", "two")]);
    let _daemon = mount(&scene, &[]);
    let calls = [waiting(&scene, "exec chmod 700 b"), waiting(&scene, "exec ln a hard")];
    gate.open();
    calls.into_iter().for_each(|call| drop(call.wait().exits(0)));
    assert_eq!(scene.shell("cat hard b; stat -c ' %h %a' b").stdout, "onetwo 1 700\n");
}

#[test]
fn moving_a_directory_amid_the_bootstrap_loses_nothing() {
    needs_fuse!();
    let files: Vec<_> = workspace::tiny(200, 1).collect();
    let under = |dir: &'static str| {
        files.iter().map(move |(name, bytes)| (format!("{dir}/{name}"), bytes.clone()))
    };
    let scene = Scene::seeded(Profile::Bare, under("from"));
    let _daemon = mount(&scene, &[]);
    scene.shell("mv from between; mv between to");
    for (name, bytes) in under("to") {
        assert_eq!(fs::read(scene.path(&name)).unwrap(), bytes, "{name}");
    }
    wait_until("the service has moved it", || {
        scene.remote_files().iter().all(|name| name.starts_with("to/"))
    });
    scene.wait_mirrored();
    assert_eq!(scene.files().len(), files.len());
}

#[test]
fn a_refused_rename_of_a_directory_moves_no_gap() {
    needs_fuse!();
    let names = ["from/sub/both", "to/sub/both", "to/sub/own"];
    let (scene, gate) = unfetched(&names.map(|name| (name, name)));
    let _daemon = mount(&scene, &[]);
    assert_eq!(rename(&scene, "from", "to", RenameFlags::empty()), Err(nix::Error::ENOTEMPTY));
    assert_eq!(scene.files(), names);
    gate.open();
    names.iter().for_each(|name| scene.wait_local(name, name));
}

#[test]
fn renaming_a_file_that_is_gone_spares_the_gap_in_its_way() {
    needs_fuse!();
    let (scene, gate) = unfetched(&[("a.md", "content")]);
    // In an ignored directory, nothing tells the kernel that a name has gone.
    scene.write("node_modules/draft", "");
    let beneath = Beneath::of(&scene);
    let _daemon = mount(&scene, &[]);
    assert!(scene.has("a.md") && scene.has("node_modules/draft"));
    fs::remove_file(beneath.path("node_modules/draft")).unwrap();
    let renamed = rename(&scene, "node_modules/draft", "a.md", RenameFlags::empty());
    assert_eq!(renamed, Err(nix::Error::ENOENT));
    gate.open();
    assert_eq!(scene.read("a.md").unwrap(), "content");
}

#[test]
fn a_gap_that_took_a_moved_directorys_name_keeps_it_after_a_crash() {
    needs_fuse!();
    let (scene, gate) = unfetched(&["a/x", "b/c", "b/d"].map(|name| (name, name)));
    // Only single directories are listed, as early in the bootstrap of a large workspace.
    let whole_listing = Gate::default();
    scene.service.fail(Route::Events, Fault::Hang(whole_listing.clone()));
    let daemon = mount(&scene, &[]);
    scene.shell("mv a elsewhere; mv b/c a");
    daemon.crash();
    let _daemon = mount(&scene, &[]);
    assert_eq!(scene.shell("ls -F . elsewhere").stdout, ".:\na\nb/\nelsewhere/\n\nelsewhere:\nx\n");
    whole_listing.open();
    gate.open();
    scene.wait_ready();
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), ["a", "b/d", "elsewhere/x"]);
    assert_eq!(scene.remote("a").unwrap(), "b/c");
}

#[test]
fn a_directory_that_holds_gaps_outlasts_its_last_file_on_disk() {
    needs_fuse!();
    let (scene, _gate) = unfetched(&[("dir/gap", "")]);
    let beneath = Beneath::of(&scene);
    let _daemon = mount(&scene, &[]);
    scene.write("dir/sent", "text");
    scene.run(&["flush"]).exits(0);
    scene.delete_remote("dir/sent");
    wait_until("the file is gone", || !beneath.path("dir/sent").exists());
    // Its answer comes after the engine's whole step.
    scene.run(&["flush"]).exits(0);
    assert!(beneath.path("dir").exists());
}

#[test]
fn a_gap_that_cannot_be_emptied_stays_on_the_service() {
    needs_fuse!();
    let (mut scene, gate) = unfetched(&[("a.md", "content")]);
    let (tmpfs, few_files) = (Some("tmpfs"), Some("nr_inodes=64"));
    let mounted = nix::mount::mount(tmpfs, &scene.dir, tmpfs, MsFlags::empty(), few_files);
    if !require("the right to mount a tmpfs", mounted.is_ok()) {
        return;
    }
    scene.mirror.dir.push("mirror");
    let _daemon = mount(&scene, &[]);
    assert!(scene.has("a.md"));
    scene.shell("mkdir node_modules; while mktemp -p node_modules; do :; done");
    assert_eq!(fs::write(scene.path("a.md"), "").unwrap_err().raw_os_error(), Some(libc::ENOSPC));
    scene.shell("rm -r node_modules");
    gate.open();
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("a.md").as_deref(), Some("content"));
    assert_eq!(scene.read("a.md").unwrap(), "content");
}

#[test]
fn a_path_into_a_small_tree_costs_no_listing_for_each_level() {
    needs_fuse!();
    let scene = Scene::with(&[("a/b/c/d/e", "deep")]);
    let is_held = |request: &Request| {
        let is_level = request.route == Route::Tree && request.param("depth") == Some("1");
        request.route == Route::Events || (is_level && request.path() != ROOT)
    };
    scene.service.fail_when(is_held, Fault::Hang(Gate::default()));
    let _daemon = scene.spawn(&["--fuse"]);
    wait_until("it is mounted", || scene.is_mounted());
    scene.shell("cat a/b/c/d/e").exits(0).says("deep");
}

#[test]
fn one_listing_answers_for_three_levels_of_a_path() {
    needs_fuse!();
    let scene = Scene::with(&[("a/b/c", "deep"), ("a/b/d/e", "deeper")]);
    let gate = Gate::default();
    let is_held = |request: &Request| request.route == Route::Tree && request.path() != ROOT;
    scene.service.fail(Route::Events, Fault::Hang(Gate::default()));
    scene.service.fail_when(is_held, Fault::Hang(gate.clone()));
    let _daemon = scene.spawn(&["--fuse"]);
    wait_until("it is mounted", || scene.is_mounted());
    scene.shell("cat a/b/c && ! test -e a/b/absent").exits(0).says("deep");
    gate.open();
    scene.shell("cat a/b/d/e").exits(0).says("deeper");
}
