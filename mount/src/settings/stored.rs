//! The settings of a mirror's latest mount, kept in its state folder so that commands need only
//! `--local-dir`, and so that its safeguards stay with it.
//!
//! They say where a token is sent, and the way to them leads through `.relay/`, which the agent can
//! write. So they count only if nobody but this user can have written them, for this very directory.

use std::{
    fmt::Display,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::{
    fcntl::{OFlag, open, openat},
    sys::stat::Mode,
};
use relayfile_state::{files, identity::Identity, ownership::RelayDir};
use relayfile_syncer::config::{Config, Face};
use serde::{Deserialize, Serialize};

use super::{Settings, credential_files, this_writer};
use crate::{
    args::Flags,
    disk,
    exit::{Fault, Result},
};

const FORMAT_VERSION: u32 = 1;
const FILE_NAME: &str = "settings.json";
const FOREIGN: &str = "it belongs to another directory";

#[derive(Serialize, Deserialize)]
struct Record<T> {
    version: u32,
    settings: T,
}

/// A full disk stops only a run whose safeguards would then be forgotten.
pub fn save(settings: &Settings) -> Result<()> {
    let (folder, kept) = (settings.config.state_folder(), settings.lasting());
    let text = serde_json::to_vec(&Record { version: FORMAT_VERSION, settings });
    // A power cut must not end a review.
    let is_durable = kept != Default::default();
    let replace = |text: Vec<u8>| files::replace(&folder.join(FILE_NAME), &text, 0o600, is_durable);
    let Err(error) = text.map_err(io::Error::from).and_then(replace) else { return Ok(()) };
    let fault = format!("cannot keep the settings in {}: {error}", folder.display());
    if is_durable && !read_in(&folder, &settings.dir).is_ok_and(|it| it.lasting() == kept) {
        let remedy = "a later run would lack these safeguards, so make room there";
        return Err(Fault::setting(format!("{fault}; {remedy}")));
    }
    tracing::warn!("{fault}; commands may need them as flags");
    Ok(())
}

/// `settings`, with the safeguards of the mirror's latest mount that they do not set themselves.
pub fn inherit(mut settings: Settings) -> Result<Settings> {
    let (dir, config) = (&settings.dir, &settings.config);
    let named = identity(dir).ok().map(|identity| identity.state_folder);
    let moved_along = named.as_ref().and_then(|it| Some(config.state_dir.join(it.file_name()?)));
    let fits = |it: &Settings| {
        (&it.config.workspace, &it.config.root) == (&config.workspace, &config.root)
    };
    // The agent can write the identity, so another directory's folder counts only for a mirror that
    // has none of its own, having been moved or copied from there.
    let elsewhere = |folder: &Option<PathBuf>| read_in(folder.as_ref()?, dir).ok().filter(fits);
    let own = || match read_in(&config.state_folder(), dir) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => {
            Err(Fault::setting(format!("{error}; run that one")))
        }
        // Settings with a safeguard are flushed, so those that a power cut has damaged had none.
        own => Ok(own.ok()),
    };
    let earlier = match elsewhere(&named).filter(|it| it.dir == *dir) {
        Some(latest) => Some(latest),
        None => own()?.or_else(|| elsewhere(&moved_along)).or_else(|| elsewhere(&named)),
    };
    earlier.into_iter().for_each(|earlier| settings.inherit(earlier));
    Ok(settings)
}

/// The settings for a command that does its own work in `dir`, with the credentials in `flags`.
pub fn load(dir: &Path, flags: &Flags) -> Result<Settings> {
    let stored = read(dir).map_err(|why| {
        let remedy =
            "run this as the user who mounts it, or pass the mount's flags, --workspace included";
        Fault::setting(format!("cannot tell how {} is mounted: {why}; {remedy}", dir.display()))
    })?;
    let mut config = Config {
        writer: this_writer(),
        face: Face::Plain,
        live: false,
        state_file: None,
        max_cycles: None,
        ..stored.config
    };
    config.credential_files.extend(credential_files(flags, dir));
    let service = Arc::new(stored.service.with_credentials(flags)?);
    Ok(Settings { service, config, ..stored })
}

/// What `.relay/` claims about `dir`.
pub fn identity(dir: &Path) -> io::Result<Identity> {
    let text = RelayDir::of(dir)?.read_identity()?;
    let text = text
        .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "it has no .relay/identity.json"))?;
    serde_json::from_slice(&text)
        .map_err(|error| io::Error::other(format!("its .relay/identity.json is damaged ({error})")))
}

fn read(dir: &Path) -> io::Result<Settings> {
    let folder = identity(dir)?.state_folder;
    let settings = read_in(&folder, dir)?;
    if settings.dir != dir || settings.config.state_folder() != folder {
        return Err(about(&folder, io::ErrorKind::Other, FOREIGN));
    }
    Ok(settings)
}

/// `Unsupported`, for a later format.
fn read_in(folder: &Path, dir: &Path) -> io::Result<Settings> {
    // Files in the mirror are ours by uid too, and hold whatever the service was given.
    if disk::real(folder).starts_with(dir) {
        return Err(about(folder, io::ErrorKind::Other, FOREIGN));
    }
    let text = open_private(folder).and_then(disk::read_text);
    let text = text.map_err(|error| about(folder, error.kind(), error))?;
    let damaged = |error| about(folder, io::ErrorKind::InvalidData, error);
    let record: Record<serde_json::Value> = serde_json::from_str(&text).map_err(damaged)?;
    if record.version != FORMAT_VERSION {
        let why = "it was written by another version of this program";
        return Err(about(folder, io::ErrorKind::Unsupported, why));
    }
    serde_json::from_value(record.settings).map_err(damaged)
}

fn about(folder: &Path, kind: io::ErrorKind, why: impl Display) -> io::Error {
    io::Error::new(kind, format!("{}: {why}", folder.join(FILE_NAME).display()))
}

fn open_private(folder: &Path) -> io::Result<File> {
    let flags = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    // Not with O_DIRECTORY, which makes gVisor follow a symlink.
    let folder = private(open(folder, flags, Mode::empty())?.into())?;
    private(openat(&folder, FILE_NAME, flags, Mode::empty())?.into())
}

fn private(file: File) -> io::Result<File> {
    if files::is_private(&file.metadata()?) {
        return Ok(file);
    }
    Err(io::Error::other("it is not private to this user"))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use relayfile_state::identity;

    use super::*;
    use crate::settings::tests::settings;

    fn mounted(home: &Path, name: &str) -> Settings {
        let home = home.display();
        let line = format!(
            "--local-dir {home}/{name} --state-dir {home}/state --token s3cret --ignore *.log"
        );
        let settings = settings(&line).unwrap().remove(0);
        let folder = settings.config.state_folder();
        fs::create_dir_all(&folder).unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).unwrap();
        save(&settings).unwrap();
        point(&settings.dir, folder);
        settings
    }

    fn point(dir: &Path, state_folder: PathBuf) {
        let (workspace_id, remote_root) = ("ws".into(), "/".to_owned().try_into().unwrap());
        let identity = Identity {
            stepped: false,
            version: 1,
            workspace_id,
            remote_root,
            epoch: Default::default(),
            state_folder,
        };
        fs::create_dir_all(dir).unwrap();
        RelayDir::of(dir)
            .unwrap()
            .write(identity::FILE_NAME, &serde_json::to_vec(&identity).unwrap())
            .unwrap();
    }

    #[test]
    fn settings_come_back_without_the_token() {
        let home = tempfile::tempdir().unwrap();
        let saved = mounted(home.path(), "mirror");
        assert_eq!(read(&saved.dir).unwrap().config.ignore, ["*.log"]);
        assert!(
            !fs::read_to_string(saved.config.state_folder().join(FILE_NAME))
                .unwrap()
                .contains("s3cret")
        );
    }

    #[test]
    fn another_mirrors_settings_are_not_trusted() {
        let home = tempfile::tempdir().unwrap();
        let (ours, other) = (mounted(home.path(), "mirror"), mounted(home.path(), "other"));
        point(&ours.dir, other.config.state_folder());
        assert!(read(&ours.dir).err().unwrap().to_string().contains("another directory"));
    }

    #[test]
    fn a_folder_that_others_can_write_is_not_trusted() {
        let home = tempfile::tempdir().unwrap();
        let saved = mounted(home.path(), "mirror");
        fs::set_permissions(saved.config.state_folder(), fs::Permissions::from_mode(0o777))
            .unwrap();
        assert!(read(&saved.dir).err().unwrap().to_string().contains("not private"));
    }
}
