//! `run` at a terminal, below an interactive shell.

use std::{fs::File, io::Write, process::Command};

use nix::{sys::stat::Mode, unistd::mkfifo};

use super::faces;
use crate::scene::{Process, Scene, require_program, wait_until};

struct Terminal {
    shell: Process,
    keys: File,
}

impl Terminal {
    /// In its shell, `$RUN COMMAND` runs a command in the mirror.
    fn open(scene: &Scene, face: &[&str]) -> Self {
        let (keys, run) = (scene.outside("keys"), scene.mount_command(&[&["run"], face].concat()));
        mkfifo(&keys, Mode::S_IRWXU).unwrap();
        let words = [run.get_program()].into_iter().chain(run.get_args());
        let words: Vec<_> = words.map(|word| word.to_str().unwrap()).collect();
        // A suite that runs in the background has inherited an ignored SIGINT.
        let mut script = Command::new("sh");
        script.args([
            "-c",
            "exec env --default-signal script -qfc 'bash --norc -i' /dev/null < keys",
        ]);
        script.env("RUN", words.join(" ") + " --").env("RELAYFILE_TOKEN", &scene.token);
        script.env("HOME", &scene.home).current_dir(keys.parent().unwrap());
        let keys = File::options().read(true).write(true).open(&keys).unwrap();
        Self { shell: Process::spawn(&mut script), keys }
    }

    /// Types, and waits until `answer` shows once more.
    #[track_caller]
    fn types(&mut self, keys: &str, answer: &str) {
        let count = || self.shell.stdout().matches(answer).count();
        let before = count();
        self.keys.write_all(keys.as_bytes()).unwrap();
        wait_until(&format!("the terminal shows {answer:?}"), || count() > before);
    }
}

#[test]
fn keys_reach_the_command_which_can_save_before_it_is_suspended_or_interrupted() {
    if !require_program("script") {
        return;
    }
    for face in faces() {
        let scene = Scene::with(&[]);
        let mut terminal = Terminal::open(&scene, face);
        let agent = "trap \"echo paused > a; kill -STOP $$; echo $((2+2))resumed\" TSTP; \
                     trap \"echo interrupted > b; exit 3\" INT; \
                     echo $((1+1))started; while :; do read -t 0.05; done";
        terminal.types(&format!("$RUN bash -c '{agent}'\n"), "2started");
        terminal.types("\x1a", "Stopped");
        terminal.types("fg; echo status=$?\n", "4resumed");
        terminal.types("\x03", "status=3");
        assert_eq!(scene.remote_files(), ["a", "b"]);
    }
}

#[test]
fn an_interactive_shell_has_the_terminal_and_a_warning_does_not_stop_the_mirror() {
    if !require_program("script") {
        return;
    }
    for face in faces() {
        let scene = Scene::with(&[]);
        let mut terminal = Terminal::open(&scene, face);
        terminal.types("PS1=$((1+1))inner $RUN bash --norc -i; echo status=$?\n", "2inner");
        terminal.types("sh -c 'echo $((2+2))asleep; exec sleep 100'\n", "4asleep");
        terminal.types("\x03", "2inner");
        terminal.types("stty tostop; echo KEY=1 > .env; read; cp .env a; read\n", "a credential");
        terminal.types("\n", "");
        scene.wait_remote("a", "KEY=1\n");
        terminal.types("\nexit 5\n", "status=5");
    }
}
