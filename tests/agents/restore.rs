//! History, and `restore`.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use jiff::Timestamp;
use relayfile_fixtures::{Fault, Profile, Route};
use relayfile_state::{
    Hash, RelPath,
    store::{Store, Version},
};

use super::{daemon, faces};
use crate::scene::{Scene, fetches, files_below, numbered, require_fuse};

const LOGO: [u8; 4] = [0x89, 0xff, 0, 1];

fn project() -> Scene {
    let files = [("utils/a.ts", &b"a\n"[..]), ("utils/logo.png", &LOGO), ("keep.md", b"k\n")];
    Scene::seeded(Profile::Go, files.map(|(name, bytes)| (name.into(), bytes.into())))
}

fn now() -> String {
    Timestamp::now().to_string()
}

fn id(text: &str) -> String {
    Hash::of(text).to_string()[..12].into()
}

fn stored(scene: &Scene) -> BTreeMap<String, Vec<u8>> {
    let bytes = |name: &str| scene.service.get(&scene.remote_path(name)).unwrap();
    scene.remote_files().into_iter().map(|name| (name.clone(), bytes(&name))).collect()
}

fn packs(scene: &Scene) -> Vec<PathBuf> {
    let is_pack = |name: &String| name.contains("store-v1/") && !name.contains("pins.db");
    let names = files_below(&scene.state_dir).into_iter().filter(is_pack);
    names.map(|name| scene.state_dir.join(name)).collect()
}

/// The versions in the store of a mirror that is not running.
fn versions(scene: &Scene) -> Vec<Version> {
    let folder = fs::read_dir(&scene.state_dir).unwrap().map(|it| it.unwrap().path());
    let folder = folder.into_iter().find(|it| it.join("index.db").exists()).unwrap();
    Store::new(&folder, 0).versions(&RelPath::root()).unwrap()
}

#[test]
fn our_own_mistake_is_undone_and_the_undoing_too() {
    for face in faces() {
        let scene = project();
        let _mount = daemon(&scene, face, &[]);
        let (before, mut wanted) = (now(), stored(&scene));
        scene.shell("rm -r utils; mkdir utils; echo junk > utils/junk.md; echo wanted > keep.md");
        scene.run(&["flush"]).exits(0);
        let (after, mistaken) = (now(), stored(&scene));

        scene
            .run(&["restore", "--dry-run", "--to", &before, "utils"])
            .exits(0)
            .says("would restore 3");
        scene.shell("test -e utils/junk.md");
        scene.run(&["restore", "--to", &before, "utils"]).exits(0).says("deleted utils/junk.md");
        scene.shell("test -e utils/a.ts; test ! -e utils/junk.md");
        scene.run(&["flush"]).exits(0);
        wanted.insert("keep.md".into(), "wanted\n".into());
        assert_eq!(stored(&scene), wanted);

        scene.run(&["restore", "--to", &after, "."]).exits(0);
        scene.run(&["flush"]).exits(0);
        assert_eq!(stored(&scene), mistaken);
    }
}

#[test]
fn a_peers_delete_is_undone_without_a_daemon_and_a_private_file_stays_private() {
    let scene = project();
    scene.put("utils/large", vec![0xff; 600 << 10]);
    scene.sync();
    scene.shell("chmod 600 utils/a.ts");
    let (before, wanted) = (now(), stored(&scene));
    ["a.ts", "logo.png", "large"]
        .iter()
        .for_each(|name| scene.delete_remote(&format!("utils/{name}")));
    scene.run(&["restore", "--to", &before, "utils"]).exits(0).says("restored 3 files");
    scene.run(&["flush"]).exits(0);
    assert_eq!(stored(&scene), wanted);
    assert_eq!(scene.path("utils/a.ts").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn restoring_to_any_earlier_moment_gives_that_moments_bytes() {
    let (scene, mut rng) = (project(), fastrand::Rng::with_seed(14));
    let _mount = daemon(&scene, &[], &[]);
    let mut moments = Vec::new();
    for step in 0..16_u8 {
        moments.push((now(), stored(&scene)));
        let names = scene.remote_files();
        let (old, new) =
            (rng.choice(&names).cloned(), format!("d{}/f{}", rng.u8(..2), rng.u8(..3)));
        let bytes = [b'a' + step, if rng.bool() { 0 } else { b'\n' }];
        match (rng.u8(..6), old) {
            (0, Some(old)) => fs::remove_file(scene.path(&old)).unwrap(),
            (1, Some(old)) => scene.delete_remote(&old),
            (2, Some(old)) => {
                fs::rename(scene.path(&old), scene.path(&format!("moved{step}"))).unwrap()
            }
            (3, _) => scene.put(&new, bytes),
            (4, Some(old)) => scene.write(&old, bytes),
            _ => scene.write(&new, bytes),
        }
        scene.sync();
    }
    rng.shuffle(&mut moments);
    for (time, files) in moments {
        scene.run(&["restore", "--to", &time, "."]).exits(0);
        scene.sync();
        assert_eq!(stored(&scene), files, "at {time}");
    }
}

#[test]
fn unsent_bytes_are_copied_before_they_are_dropped_and_can_be_restored() {
    let scene = project();
    scene.sync();
    scene.shell("echo precious > keep.md; echo new > new.md; sleep 0.05");
    let before = now();
    scene.run(&["restore", "."]).exits(0).says("updated keep.md").says(&id("new\n"));
    assert_eq!((scene.read("keep.md").unwrap(), scene.has("new.md")), ("k\n".into(), false));
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.service.writes().len(), 0);
    scene.run(&["restore", "--copy", &id("new\n"), "new.md"]).exits(0).says("created new.md");
    assert_eq!(scene.read("new.md").unwrap(), "new\n");
    scene.run(&["restore", "--to", &before, "."]).exits(0);
    assert_eq!(scene.shell("cat keep.md new.md").stdout, "precious\nnew\n");
}

#[test]
fn what_history_lacks_is_named_and_sync_goes_on() {
    type Harm = fn(&Scene);
    let damage: Harm = |scene| packs(scene).iter().for_each(|it| fs::write(it, "x").unwrap());
    for (size, harm) in [("0", (|_| ()) as Harm), ("1M", damage)] {
        let scene = project();
        let mount = daemon(&scene, &[], &["--history-max-size", size]);
        let before = now();
        scene.shell("rm utils/logo.png; echo junk > utils/junk");
        scene.run(&["flush"]).exits(0);
        mount.stop().exits(0);
        harm(&scene);
        scene
            .run(&["restore", "--to", &before, "utils", "typo"])
            .exits(1)
            .says("utils/logo.png")
            .says("typo");
        assert!(!scene.has("utils/junk"));
    }
}

#[test]
fn history_stays_within_its_size_and_a_rename_or_a_text_save_fetches_nothing() {
    let scene = project();
    let mount = daemon(&scene, &[], &["--history-max-size", "64K"]);
    let fetched = || scene.service.requests().iter().filter(|it| fetches(it)).count();
    let before = fetched();
    scene.shell("mv utils/logo.png logo.png");
    for letter in 'a'..='h' {
        scene.write("keep.md", letter.to_string().repeat(20 << 10));
        scene.run(&["flush"]).exits(0);
    }
    mount.stop().exits(0);
    let sizes = versions(&scene).into_iter().map(|it| it.size);
    assert_eq!((sizes.sum::<u64>(), fetched()), (60 << 10, before));
}

#[test]
fn the_versions_of_a_file_that_is_denied_are_forgotten() {
    let scene = Scene::with(&[("secret", "first"), ("other", "1")]);
    scene.sync();
    let before = now();
    scene.put("secret", "second");
    scene.sync();
    assert_eq!(versions(&scene).len(), 1);
    let path = scene.remote_path("secret");
    let is_secret =
        move |request: &relayfile_fixtures::Request| fetches(request) && request.mentions(&path);
    scene.service.fail_when(is_secret, Fault::refuse(403, "denied"));
    scene.put("secret", "third");
    scene.once(&[]);
    assert_eq!((scene.has("secret"), versions(&scene)), (false, Vec::new()));
    scene.run(&["restore", "--to", &before, "secret"]).exits(1);
    assert!(!scene.has("secret"));
}

#[test]
fn a_save_that_was_overwritten_unsent_is_named_and_an_unsent_delete_counts_from_when_it_was_made() {
    let scene = project();
    let _mount = daemon(&scene, &[], &["--review"]);
    scene.shell("echo first > keep.md; rm utils/a.ts; echo one > log; sleep 0.05");
    scene.run(&["diff"]).exits(0);
    let between = now();
    scene.shell("echo second > keep.md; echo two >> log; echo new > utils/b.ts");
    scene.run(&["restore", "--to", &between, "."]).exits(1).says("keep.md: history has no copy");
    assert_eq!(scene.shell("cat keep.md log; ls utils").stdout, "second\none\nlogo.png\n");
}

#[test]
fn a_time_before_an_import_removes_none_of_it() {
    let scene = Scene::with(&[]);
    scene.shell("mkdir src; echo one > src/a; echo one > src/b; sleep 0.05");
    scene.sync();
    scene.shell("rm src/a");
    scene.run(&["restore", "--to", "10m", "src"]).exits(0).says("history begins");
    assert_eq!(scene.files(), ["src/a", "src/b"]);
}

#[test]
fn a_growing_log_is_never_fetched_and_pushes_out_no_other_file() {
    let scene = project();
    let _mount = daemon(&scene, &[], &["--history-max-size", "512K"]);
    let before = now();
    scene.shell("rm utils/logo.png; head -c 30000 /dev/zero > binary.log");
    scene.run(&["flush"]).exits(0);
    let fetched = || scene.service.requests().iter().filter(|it| fetches(it)).count();
    let fetched_before = fetched();
    for _ in 0..20 {
        scene.append("binary.log", "more");
        scene.run(&["flush"]).exits(0);
    }
    assert_eq!(fetched(), fetched_before);
    scene.run(&["restore", "--to", &before, "utils"]).exits(0);
    assert_eq!(fs::read(scene.path("utils/logo.png")).unwrap(), LOGO);
}

#[test]
fn a_peers_mass_delete_that_is_held_is_undone_path_by_path() {
    for is_live in [false, true] {
        let names = (0..30).map(|n| format!("{}/{n}", ["one", "two"][n % 2]));
        let scene = Scene::seeded(Profile::Go, names.clone().map(|it| (it.clone(), it.into())));
        scene.put("kept", "k");
        scene.sync();
        let (before, wanted) = (now(), stored(&scene));
        names.for_each(|name| scene.delete_remote(&name));
        let _mount = is_live.then(|| scene.spawn(&[]));
        scene.run(&["restore", "--to", &before, "one"]).exits(0).says("restored 15 files");
        scene.run(&["flush"]);
        assert_eq!((scene.remote_files().len(), scene.files().len()), (16, 31));
        scene.run(&["restore", "--to", &before, "."]).exits(0).says("restored 15 files");
        scene.run(&["flush"]).exits(0);
        assert_eq!(stored(&scene), wanted);
    }
}

#[test]
fn our_own_deletes_that_are_held_are_undone_and_no_more_are_sent() {
    for face in faces().into_iter().map(Some).chain([None]) {
        let scene = Scene::seeded(Profile::Go, numbered(30));
        scene.put("linear/1", LOGO);
        scene.once(&["--protect", "linear"]).exits(0);
        let _mount = face.map(|face| daemon(&scene, face, &["--protect", "linear"]));
        for (script, to) in [("rm -r linear", &[][..]), ("rm -r ./*", &["--to", &now()])] {
            scene.shell(script);
            scene.run(&["flush"]).exits(1).says("resolve");
            // A slow `rm` gets its first few through.
            let deletes =
                || scene.service.requests().iter().filter(|it| it.route == Route::Delete).count();
            let sent = deletes();
            // Bringing most of them back does not let the others go.
            let most: Vec<_> = numbered(25).map(|(name, _)| name).collect();
            let most: Vec<_> = most.iter().map(String::as_str).collect();
            scene.run(&[&["restore"], &most[..], to].concat()).exits(0);
            scene.run(&["flush"]).exits(1);
            scene.run(&[&["restore", "."], to].concat()).exits(0);
            scene.run(&["flush"]).exits(0);
            scene.run(&["ready", "--timeout", "10s"]).exits(0);
            scene.assert_mirrored();
            assert_eq!((deletes(), scene.remote_files().len()), (sent, 31));
        }
    }
}

#[test]
fn files_that_were_removed_emptied_or_renamed_before_they_were_fetched_come_back() {
    if !require_fuse() {
        return;
    }
    let scene = project();
    let _mount = daemon(&scene, &["--fuse"], &["--lazy", "**"]);
    let (before, wanted) = (now(), stored(&scene));
    scene.shell("rm utils/logo.png; echo other > keep.md; mv utils/a.ts moved");
    scene.run(&["flush"]).exits(0);
    scene.run(&["restore", "--to", &before, "."]).exits(0).says("restored 4 files");
    scene.run(&["flush"]).exits(0);
    assert_eq!(stored(&scene), wanted);
}

#[test]
fn what_has_since_been_excluded_or_ignored_is_left_alone() {
    let scene = project();
    scene.once(&["--review"]).exits(0);
    scene.shell("echo one > utils/a.ts; echo one > local; sleep 0.05");
    scene.run(&["diff"]).exits(0);
    let before = now();
    scene.shell("echo two >> utils/a.ts; echo two >> local");
    scene.run(&["publish", "utils"]).exits(0);
    scene.once(&["--review", "--exclude", "utils", "--ignore", "local"]).exits(0);
    scene.run(&["restore", "--to", &before, "."]).exits(0).says("restored 0 files");
}

#[test]
fn a_file_that_only_came_to_this_mirror_later_is_not_removed_but_a_peers_new_one_is() {
    for flags in [["--lazy", "utils"], ["--exclude", "utils"], ["--sync-mode", "write-only"]] {
        let scene = project();
        scene.once(&flags).exits(0);
        let (before, wanted) = (now(), stored(&scene));
        scene.once(&["--sync-mode", "mirror"]).exits(0);
        scene.put("utils/new", "new");
        scene.put("utils/a.ts", "edited");
        scene.run(&["restore", "--to", &before, "."]).exits(0).says("restored 2 files");
        scene.run(&["flush"]).exits(0);
        assert_eq!(stored(&scene), wanted, "{flags:?}");
    }
}

#[test]
fn a_file_whose_denial_was_lifted_is_not_removed() {
    let scene = project();
    scene.sync();
    let (path, is_denied) = (scene.remote_path("secret"), Arc::new(AtomicBool::new(true)));
    let denial = is_denied.clone();
    let is_refused = move |request: &relayfile_fixtures::Request| {
        denial.load(Ordering::SeqCst) && fetches(request) && request.mentions(&path)
    };
    scene.service.fail_when(is_refused, Fault::refuse(403, "denied"));
    scene.put("secret", "s");
    let _mount = daemon(&scene, &[], &["--websocket=false"]);
    scene.once(&[]);
    let before = now();
    is_denied.store(false, Ordering::SeqCst);
    scene.put("secret", "s");
    scene.sync();
    scene.run(&["restore", "--to", &before, "."]).exits(0).says("restored 0 files");
    assert!(scene.has("secret"));
}

#[test]
fn a_restore_can_be_undone_however_small_the_history_and_keeps_the_versions_that_it_needs() {
    let files = |byte: u8| (0..10).map(move |n| (format!("d/{n}"), vec![byte + n; 100_000]));
    let scene = Scene::seeded(Profile::Go, files(0));
    let _mount = daemon(&scene, &[], &["--history-max-size", "1200K"]);
    let mut moments = vec![(now(), stored(&scene))];
    for (name, bytes) in files(200).rev() {
        scene.put(&name, bytes);
        scene.sync();
    }
    scene.write("d/results", vec![0xfe; 600_000]);
    scene.sync();
    moments.push((now(), stored(&scene)));
    for (time, files) in moments {
        scene.run(&["restore", "--to", &time, "d"]).exits(0).says("restored 11 files");
        scene.sync();
        assert!(stored(&scene) == files);
    }
}

#[test]
fn a_restore_that_cannot_keep_a_copy_changes_nothing() {
    let scene = project();
    scene.sync();
    let store = packs(&scene)[0].parent().unwrap().to_owned();
    fs::remove_dir_all(&store).unwrap();
    fs::write(store, "in the way").unwrap();
    scene.shell("echo precious > keep.md; mv utils/logo.png renamed.png");
    scene.run(&["restore", "."]).exits(1).says("no copy can be kept").says("restored 0 files");
    assert_eq!(scene.shell("cat keep.md; ls").stdout, "precious\nkeep.md\nrenamed.png\nutils\n");
}

#[test]
fn a_dry_run_names_what_the_restore_then_cannot_do_and_a_rename_is_undone_whole_or_not_at_all() {
    let scene = project();
    scene.once(&["--review"]).exits(0);
    scene.shell(
        "mv keep.md moved.md; mkdir -p keep.md/node_modules; echo 1 > keep.md/node_modules/x",
    );
    scene.shell("rm utils/a.ts; mkdir -p utils/a.ts/d/empty; echo junk > utils/a.ts/d/junk");
    let [dry, real] = [&["restore", "--dry-run", "."][..], &["restore", "."]].map(|args| {
        let run = scene.run(args).exits(1).says("keep.md: something is in its way");
        run.says("moved.md: it stays").says("2 files, but not 2 paths").stdout.clone()
    });
    assert_eq!(dry, real);
    assert_eq!(scene.shell("cat moved.md utils/a.ts").stdout, "k\na\n");
}

#[test]
fn a_restored_file_has_the_mode_that_it_had_whatever_the_umask() {
    let scene = project();
    let modes = "stat -c %a run private shared utils/logo.png";
    scene.sync();
    scene.shell("echo 1 > run; echo 2 > private; echo 3 > shared; chmod 755 run; chmod 666 shared");
    scene.shell("chmod 600 private utils/logo.png");
    scene.sync();
    let (before, wanted) = (now(), scene.shell(modes).stdout);
    for to in [&[][..], &["--to", &before]] {
        scene.shell("rm run private shared utils/logo.png");
        if !to.is_empty() {
            scene.sync();
        }
        scene.run(&[&["restore", "."], to].concat()).exits(0);
        assert_eq!(scene.shell(modes).stdout, wanted);
    }
}

#[test]
fn what_resolve_or_an_earlier_release_put_away_is_listed_and_can_be_brought_back() {
    let scene = project();
    scene.sync();
    scene.put("keep.md", "theirs\n");
    scene.shell("echo mine > keep.md; chmod 640 keep.md");
    scene.run(&["flush"]).exits(1);
    scene.run(&["resolve", "--keep", "remote", "keep.md"]).exits(0);
    scene.write(&format!(".relay/replaced{}.rev_1.local", scene.remote_path("keep.md")), "quiet\n");
    scene.write(".relay/conflicts/resolved/dropped-20260101T000000.000Z/keep.md", "dropped\n");
    scene.write(".relay/conflicts/resolved/notes", "somebody's own");
    let listed = scene.run(&["restore", "--list", "keep.md"]).exits(0).stdout.clone();
    assert_eq!(files_below(&scene.path(".relay/conflicts")), ["resolved/notes"]);
    assert!(!scene.has(".relay/replaced"));
    for text in ["quiet\n", "dropped\n", "mine\n"] {
        assert!(listed.contains(&id(text)), "{text} is not in {listed}");
        scene.run(&["restore", "--copy", &id(text), "keep.md"]).exits(0);
        assert_eq!(scene.read("keep.md").unwrap(), text);
    }
    assert_eq!(scene.shell("stat -c %a keep.md").stdout, "640\n");
    scene.run(&["restore", "--copy", &id("mine\n"), "utils/a.ts"]).exits(1).says("--list");
}

#[test]
fn a_link_that_was_replaced_comes_back_as_one() {
    let scene = project();
    for change in ["ln -s keep.md link", "rm link; echo file > link"] {
        scene.shell(change);
        scene.sync();
    }
    scene.run(&["restore", "--copy", &id("keep.md"), "link"]).exits(0);
    assert_eq!(scene.shell("readlink link").stdout, "keep.md\n");
}

#[test]
fn status_counts_the_versions_that_went_without_a_copy() {
    let scene = project();
    let _mount = daemon(&scene, &[], &["--history-max-size", "8K"]);
    let path = scene.remote_path("utils/logo.png");
    let is_rescue = move |it: &relayfile_fixtures::Request| fetches(it) && it.mentions(&path);
    scene.service.fail_when(is_rescue, Fault::refuse(500, "internal"));
    scene.write("keep.md", "large".repeat(9000));
    scene.run(&["flush"]).exits(0);
    assert!(!scene.run(&["status"]).stdout.contains("not kept"));
    scene.shell("rm keep.md utils/logo.png");
    scene.run(&["flush"]).exits(0);
    scene.run(&["status"]).says("not kept     2 ");
}
