//! What looks like a credential, by its name or by its first bytes.

use bstr::ByteSlice;
use relayfile_state::RelPath;

use crate::remote::Body;

const NAMES: &str = ".envrc .npmrc .pypirc .netrc _netrc .git-credentials .pgpass .my.cnf .s3cfg .boto \
    .vault-token .dockercfg .credentials.json application_default_credentials.json credentials.tfrc.json \
    id_rsa id_dsa id_ecdsa id_ecdsa_sk id_ed25519 id_ed25519_sk";
/// Names that mean nothing without their directory.
const TAILS: &str = ".aws/credentials .docker/config.json .kube/config .cargo/credentials \
    .cargo/credentials.toml .gem/credentials .codex/auth.json gh/hosts.yml git/credentials \
    gcloud/credentials.db gcloud/access_tokens.db .relayfile/credentials.json";
const KEY_STORES: [&str; 4] = ["p12", "pfx", "jks", "keystore"];
const KEY_DIRS: [&str; 2] = [".gnupg/", ".aws/sso/cache/"];
/// A file of variables that has one of these in its name holds placeholders.
const TEMPLATES: &str = "example examples sample template tmpl tpl dist default defaults schema";
/// `.env.d.ts` and the like are source code.
const SOURCES: [&str; 6] = ["ts", "js", "mjs", "py", "go", "md"];
/// Several times a large key with its chain of certificates.
pub(super) const MAX_KEY_FILE_BYTES: u64 = 64 << 10;

pub(super) fn is_named_like_one(path: &RelPath) -> bool {
    let (text, name) = (path.as_str(), path.name());
    let is_whole = |before: &str| before.is_empty() || before.ends_with('/');
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    let has_variables =
        (extension == "env" || name.starts_with(".env.")) && !SOURCES.contains(&extension);
    let is_template = |word| TEMPLATES.split(' ').any(|it| it.eq_ignore_ascii_case(word));
    (has_variables && !name.split(['.', '-', '_']).any(is_template))
        || KEY_STORES.contains(&extension)
        || NAMES.split(' ').any(|it| it == name)
        || TAILS.split(' ').any(|tail| text.strip_suffix(tail).is_some_and(is_whole))
        || KEY_DIRS.iter().any(|dir| text.split_once(dir).is_some_and(|(up, _)| is_whole(up)))
}

/// Whether these are the bytes of a key file. A program or a page that quotes a key's header is none.
pub fn holds_private_key(body: &Body) -> bool {
    let Some(bytes) = body.held().filter(|_| body.size() <= MAX_KEY_FILE_BYTES) else {
        return false;
    };
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii_start();
    let is_header =
        |line: &[u8]| line.starts_with(b"-----BEGIN ") && line.contains_str("PRIVATE KEY");
    match text {
        _ if text.starts_with(b"-----BEGIN ") || text.starts_with(b"Bag Attributes") => {
            text.lines().any(is_header)
        }
        // A cloud's key for a service account.
        [b'{', ..] => text.find("\"private_key\"").is_some_and(|at| {
            let value = text[at..].splitn_str(4, "\"").nth(3).unwrap_or_default();
            value.lines().next().is_some_and(is_header)
        }),
        _ => text.starts_with(b"PuTTY-User-Key-File-"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_known_by_name_and_their_templates_are_not() {
        let is_one = |path: &str| is_named_like_one(&RelPath::new(path).unwrap());
        let secrets =
            ".env a/.env.production prod.env home/.aws/credentials .ssh/id_rsa k.p12 .gnupg/x";
        for path in secrets.split(' ') {
            assert!(is_one(path), "{path}");
        }
        let others = ".env.example .env.local.sample example.env env .env.d.ts .ssh/id_rsa.pub \
                      docs/credentials my.aws/credentials cert.pem environment.py";
        for path in others.split(' ') {
            assert!(!is_one(path), "{path}");
        }
    }

    #[test]
    fn a_key_is_known_by_its_header_and_a_mention_of_one_is_not() {
        let header = |kind: &str| format!("-----BEGIN {kind}-----");
        let (key, certificate) = (header("EC PRIVATE KEY"), header("CERTIFICATE"));
        for (text, is_key) in [
            (format!("{key}\nAAAA\n"), true),
            (format!("\u{feff}\r\n{certificate}\r\nAAAA\r\n{key}\r\n"), true),
            (header("PGP PRIVATE KEY BLOCK"), true),
            (format!(r#"{{"type": "service_account", "private_key": "{key}\nAAAA"}}"#), true),
            (format!("{certificate}\nAAAA\n"), false),
            (format!("# Keys\n\n{key}\n"), false),
            (r#"{"private_key": "", "help": "a PRIVATE KEY"}"#.into(), false),
        ] {
            assert_eq!(holds_private_key(&Body::Bytes(text.clone().into())), is_key, "{text}");
        }
    }
}
