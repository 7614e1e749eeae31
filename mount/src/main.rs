use std::{env, process::ExitCode};

fn main() -> ExitCode {
    relayfile_mount::run(env::args_os().skip(1)).into()
}
