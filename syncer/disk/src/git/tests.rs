//! git itself is the judge of what `--gitignore` sends.

use std::{fs, process::Command};

use fastrand::Rng;
use relayfile_engine::{config::Config, policy, scope::Scope};
use relayfile_state::RemoteRoot;
use tempfile::TempDir;

use super::*;
use crate::Directory;

/// No directory has a file's name, and none is a credential's or matches a default.
const DIRS: [&str; 6] = ["a", "b", "Src", "{{n}}", "d e", "x.d"];
const FILES: [&str; 14] = [
    "f",
    "g",
    "f.md",
    "G.txt",
    "1.sql",
    "Icon\r",
    "#h",
    "!i",
    "j ",
    "[k]",
    "*",
    "é",
    "$l",
    "f.{md,txt}",
];
const GLOBS: [&str; 26] = [
    "*",
    "**",
    "?",
    "*.md",
    "*.{md,txt}",
    "f*",
    "*f*",
    "[a-g]",
    "[!a]",
    "[^f]*",
    "[[:digit:]].sql",
    "[[:upper:]]*",
    "\\#h",
    "\\!i",
    "j\\ ",
    "\\[k]",
    "\\*",
    "[",
    "[z-a]",
    "[]k]*",
    "f\\",
    "src",
    "g.TXT",
    "??",
    "*.*",
    "***",
];

/// A work tree at `top`. Its user's rules are its own, so that the machine's have no say.
struct Tree {
    home: TempDir,
    top: PathBuf,
}

impl Tree {
    fn new(init: &[&str]) -> Self {
        let home = tempfile::tempdir().unwrap();
        let tree = Self { top: home.path().join("top"), home };
        fs::create_dir(&tree.top).unwrap();
        tree.git("", &[&["init", "-q", "--template="], init].concat());
        tree.git("", &["config", "core.excludesFile", "../users"]);
        tree
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.top.join(name).parent().unwrap()).unwrap();
        fs::write(self.top.join(name), text).unwrap();
    }

    fn git(&self, dir: &str, words: &[&str]) -> String {
        let mut git = Command::new("git");
        git.current_dir(self.top.join(dir)).env("HOME", self.home.path());
        git.args(["--literal-pathspecs", "-c", "user.name=a", "-c", "user.email=a@example.com"]);
        let output = git.args(words).output().expect("git is installed");
        assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn would_add(&self, dir: &str) -> BTreeSet<String> {
        let listed =
            self.git(dir, &["ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
        listed.split_terminator('\0').map(Into::into).collect()
    }

    fn root(&self, dir: &str) -> Root {
        Root::at(self.top.join(dir)).unwrap()
    }

    /// With the mirror at `dir`.
    fn would_send(&self, dir: &str) -> BTreeSet<String> {
        let root = RemoteRoot::new("/").unwrap();
        let config = Config::new("ws".into(), root, self.top.join(dir), "/state".into());
        let config = Config { gitignore: true, ..config };
        let mut disk = Directory::new(self.root(dir), config.permissions, None).unwrap();
        let files = policy::leaving((&config, &Scope::default()), &mut disk, &|_| false).unwrap();
        files.iter().map(ToString::to_string).collect()
    }

    fn fault(&self) -> String {
        let found = read(&self.root(""), &self.top, &RelPath::root(), &[]).unwrap().found;
        found.unwrap_err()
    }
}

fn pick(rng: &mut Rng, words: &[&'static str]) -> &'static str {
    words[rng.usize(..words.len())]
}

fn rules(rng: &mut Rng) -> String {
    let mut text = pick(rng, &["", "", "\u{feff}", "# note\n"]).to_owned();
    for _ in 0..rng.usize(..6) {
        let mut names: Vec<_> = (0..rng.usize(1..4) * rng.usize(..2))
            .map(|_| if rng.bool() { pick(rng, &DIRS) } else { pick(rng, &["*", "**", "?"]) })
            .collect();
        let last = [&DIRS[..], &FILES, &GLOBS, &GLOBS][rng.usize(..4)];
        names.push(pick(rng, last));
        let (start, end) =
            (["", "", "", "!", "!", "/", "!/", " "], ["", "", "", "/", " ", "\r", "\t"]);
        text += &format!("{}{}{}\n", pick(rng, &start), names.join("/"), pick(rng, &end));
    }
    text.truncate(text.len() - usize::from(text.ends_with('\n') && rng.bool()));
    text
}

#[test]
fn random_trees_and_patterns_mean_what_they_do_to_git() {
    let count = env::var("RELAYFILE_TEST_TREES").map_or(150, |it| it.parse().unwrap());
    let (mut sent, mut kept) = (0, 0);
    for seed in 0..count {
        let rng = &mut Rng::with_seed(seed);
        let tree = Tree::new(if seed % 7 == 0 { &["--object-format=sha256"] } else { &[] });
        let mirror = pick(rng, &["", "", "in/mirror-of-a-long-name/"]);
        let dir = |rng: &mut Rng| {
            (0..rng.usize(..4)).map(|_| format!("{}/", pick(rng, &DIRS))).collect::<String>()
        };
        let files: BTreeSet<_> =
            (0..40).map(|_| format!("{mirror}{}{}", dir(rng), pick(rng, &FILES))).collect();
        files.iter().for_each(|file| tree.write(file, ""));
        for place in [String::new(), mirror.into(), format!("{mirror}{}/", pick(rng, &DIRS))] {
            tree.write(&format!("{place}.gitignore"), rules(rng));
        }
        tree.write(".git/info/exclude", rules(rng));
        tree.write("../users", rules(rng));
        let forced = files.iter().filter(|_| rng.u8(..8) == 0).map(String::as_str);
        tree.git("", &["add", "-f", "--"].into_iter().chain(forced).collect::<Vec<_>>());
        let first = files.first().unwrap();
        let variant: &[&[&str]] = match seed % 5 {
            0 => &[&["update-index", "--index-version", "4"]],
            1 => &[&["config", "core.ignoreCase", "true"]],
            2 => &[
                &["add", "-f", first],
                &["update-index", "--split-index"],
                &["rm", "-qf", "--cached", first],
            ],
            3 => &[&["add", "-fN", first], &["update-index", "--index-version", "4"]],
            _ => &[],
        };
        variant.iter().for_each(|words| drop(tree.git("", words)));
        // Rules that take the mirror itself are the one difference, which has a test of its own.
        let is_ignored = |dir| {
            let mut git = Command::new("git");
            git.current_dir(&tree.top).args(["check-ignore", "-v", "--no-index", dir]);
            !git.output().unwrap().stdout.is_empty()
        };
        if !mirror.is_empty() && (is_ignored("in") || is_ignored(mirror.trim_end_matches('/'))) {
            continue;
        }
        let (ours, gits) = (tree.would_send(mirror), tree.would_add(mirror));
        let differing: Vec<_> = ours.symmetric_difference(&gits).collect();
        assert!(differing.is_empty(), "seed {seed}: {differing:?} in {:?}", tree.home.keep());
        (sent, kept) = (sent + ours.len(), kept + files.len().saturating_sub(ours.len()));
    }
    assert!(sent > kept / 4 && kept > sent / 10, "{sent} sent, {kept} kept");
}

#[test]
fn a_project_that_ignores_the_mirror_does_not_keep_all_of_it_local() {
    let tree = Tree::new(&[]);
    tree.write(".gitignore", "/mounts/\nsecret\n");
    ["mounts/m/work", "mounts/m/secret"].iter().for_each(|name| tree.write(name, ""));
    assert_eq!(Vec::from_iter(tree.would_send("mounts/m")), ["work"]);
}

#[test]
fn a_linked_work_tree_and_a_submodule_each_go_by_their_own_files() {
    let tree = Tree::new(&[]);
    tree.git("", &["commit", "-q", "--allow-empty", "-m", "one"]);
    tree.git("", &["worktree", "add", "-q", "linked"]);
    tree.write(".git/info/exclude", "*.out\nvendor\n");
    tree.git("linked", &["init", "-q", "--template=", "vendor"]);
    tree.write("linked/vendor/.git/info/exclude", "inner\n");
    for name in ["a.out", "forced.out", "inner", "vendor/a.out", "vendor/inner"] {
        tree.write(&format!("linked/{name}"), "");
    }
    tree.git("linked/vendor", &["commit", "-q", "--allow-empty", "-m", "one"]);
    tree.git("linked", &["add", "-f", "forced.out", "vendor"]);
    assert_eq!(Vec::from_iter(tree.would_send("linked")), ["forced.out", "inner", "vendor/a.out"]);
}

#[test]
fn the_users_rules_are_found_through_every_kind_of_include() {
    for (section, applies) in [
        ("include", true),
        ("includeIf \"gitdir:top/\"", true),
        ("includeIf \"gitdir/i:TOP/.git\"", true),
        ("includeIf \"gitdir:elsewhere/\"", false),
        ("includeIf \"onbranch:work/\"", true),
        ("includeIf \"onbranch:main\"", false),
        ("includeIf \"hasconfig:remote.*.url:https://example.com/**\"", true),
    ] {
        let tree = Tree::new(&["--initial-branch=work/1"]);
        tree.git("", &["remote", "add", "origin", "https://example.com/r"]);
        let config = fs::read_to_string(tree.top.join(".git/config")).unwrap();
        tree.write(".git/config", format!("{config}[{section}]\n\tpath = ../../more\n"));
        tree.write("../more", "[Core]\n\texcludesfile = \"../my rules\" # mine\n");
        tree.write("../my rules", "mine\n");
        tree.write("mine", "");
        assert_eq!(tree.would_add("").is_empty(), applies, "{section}");
        assert_eq!(tree.would_send(""), tree.would_add(""), "{section}");
    }
}

#[test]
fn what_cannot_be_read_within_limits_is_named() {
    let entry = [&[0; 62][..], &[0], &[b'x'; 1000], &[0]].concat();
    let swelling = [&b"DIRC\0\0\0\x04\0\0\x10\0"[..], &entry.repeat(0x1000), &[0; 20]].concat();
    for (file, bytes, cause) in [
        (".git/index", &b"DIRC\0\0\0\x02\xff\xff\xff\xff and no more"[..], "damaged"),
        (".git/index", &swelling, "too many names"),
        (".git/config", b"[core\nsecret", "syntax"),
        (".git/config", b"[include]\npath = config\n", "too many files"),
        (".git/info/exclude", &vec![b'a'; 2 << 20], "over 1 MiB"),
    ] {
        let tree = Tree::new(&[]);
        tree.write(file, bytes);
        let fault = tree.fault();
        assert!(
            fault.contains(file) && fault.contains(cause) && !fault.contains("secret"),
            "{fault}"
        );
    }
    let tree = Tree::new(&[]);
    nix::unistd::mkfifo(&tree.home.path().join("users"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(tree.fault().contains("not a regular file"));
}
