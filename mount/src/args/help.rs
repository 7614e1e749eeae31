//! The parts of the help that no single flag or command supplies.

/// All of `-h`, which has to fit one screen.
pub const SUMMARY: &str = "\
Mirrors a Relayfile workspace into a directory, as plain files or through FUSE.

  relayfile-mount run FLAGS -- COMMAND...    mount, run COMMAND there, and flush
  relayfile-mount FLAGS                      keep a mirror in step until stopped
  relayfile-mount COMMAND [--local-dir DIR]  work on a mirror

Flags of a mount; the token comes from RELAYFILE_TOKEN:
  --base-url URL      the service
  --workspace ID      the workspace
  --local-dir DIR     the mirror
  --remote-path PATH  the remote directory to mirror [default: /]
  --mode auto         use FUSE where it works, and else plain files
  --branch NAME       keep the work apart until `publish`; or --review

Commands:
  ready, status       is the mirror complete, and what is it doing?
  flush, verify, add  does the service have every file? send an ignored one
  log, wait           follow changes, or wait for a file
  diff, publish       see what the service lacks, and send it
  branches, discard   list branches, or drop one; `revert` undoes one
  mark, restore       name the present state; undo changes, ours or a peer's
  resolve, doctor     settle conflicts and held deletes; find out what is wrong

--help lists every flag and command; COMMAND --help describes one.
";

/// The opening of `--help`.
pub const EXAMPLES: &str = "\
Mirrors a Relayfile workspace into a directory, as plain files or through FUSE.

Examples:
  export RELAYFILE_BASE_URL=https://files.example.com RELAYFILE_TOKEN=...

  Run a command in the workspace, and store what it wrote:
    relayfile-mount run --workspace ws --local-dir ./mirror -- make docs

  Keep a mirror in step, and ask about it:
    relayfile-mount --workspace ws --local-dir ./mirror --mode auto &
    relayfile-mount ready --wait --local-dir ./mirror
    relayfile-mount flush --local-dir ./mirror

  Inside a mirror, see the last ten minutes' changes, and undo those in src/:
    relayfile-mount log --since 10m
    relayfile-mount restore --to 10m src";

pub const CLOSING: &str = "\
Flags may also be written in Go's way: -flag, -flag=value, -switch=false. A flag beats its variable.

Exit status: 0 done; 75 not finished, run again; 77 the service refused the token; 2 bad arguments; 1 anything else.";
