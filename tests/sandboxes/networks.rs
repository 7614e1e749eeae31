//! Certificates and proxies.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use super::front::Front;
use crate::scene::{Process, Scene, require, require_program, wait_for};

/// Serves TLS with the certificate and key in one file, and prints its port.
const TLS_FRONT: &str = "
import asyncio, ssl, sys
async def carry(source, sink):
    while data := await source.read(65536):
        sink.write(data)
    sink.close()
async def serve(reader, writer):
    inner = await asyncio.open_connection('127.0.0.1', sys.argv[2])
    await asyncio.gather(carry(reader, inner[1]), carry(inner[0], writer))
async def main():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sys.argv[1])
    server = await asyncio.start_server(serve, '127.0.0.1', 0, ssl=tls)
    print(server.sockets[0].getsockname()[1], file=sys.stderr, flush=True)
    await server.serve_forever()
asyncio.run(main())";

/// Makes `NAME.pem`, signed by itself as an authority, and `NAME.both`, which adds its key.
const CERTIFY: &str = r#"cd ..; certify() {
    openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $1.key -subj /CN=$1 -out $1.csr
    printf 'basicConstraints=critical,CA:TRUE\nsubjectAltName=%s\n' $2 > $1.ext
    printf '[ca]\ndefault_ca=it\n[it]\ndatabase=%s\nserial=serial\nnew_certs_dir=.\npolicy=any\n[any]\nCN=optional\n' $1.db > $1.cnf
    touch $1.db
    openssl ca -batch -notext -config $1.cnf -selfsign -keyfile $1.key -rand_serial -md sha256 -extfile $1.ext \
        -startdate 20200101000000Z -enddate $3 -in $1.csr -out $1.pem
    cat $1.pem $1.key > $1.both
}
certify good IP:127.0.0.1 21000101000000Z
certify misnamed DNS:elsewhere.test 21000101000000Z
certify expired IP:127.0.0.1 20200102000000Z"#;

#[test]
fn a_self_signed_certificate_needs_trust_the_right_name_and_current_dates() {
    let has_openssl = Command::new("openssl").arg("version").output().is_ok();
    if !require("openssl", has_openssl) || !require_program("python3") {
        return;
    }
    let mut scene = Scene::with(&[("a", "1")]);
    scene.shell(CERTIFY);
    for (served, trusted, complaint) in [
        ("good", "misnamed", Some("UnknownIssuer")),
        ("misnamed", "misnamed", Some("not valid for name")),
        ("expired", "expired", Some("expired")),
        ("good", "good", None),
    ] {
        let front = Process::spawn(
            Command::new("python3")
                .args(["-c", TLS_FRONT])
                .arg(scene.outside(&format!("{served}.both")))
                .arg(scene.service.port().to_string()),
        );
        let port: u16 =
            wait_for("the front listens", || front.log().strip_suffix('\n')?.parse().ok());
        scene.mirror.url = format!("https://127.0.0.1:{port}");
        let mut command = scene.mount_command(&["--once"]);
        let run =
            Process::spawn(command.env("SSL_CERT_FILE", scene.outside(&format!("{trusted}.pem"))));
        match complaint {
            Some(complaint) => run.wait_for_log(complaint),
            None => drop(run.wait().exits(0)),
        }
        assert_eq!(scene.has("a"), complaint.is_none(), "{served}, trusting {trusted}");
    }
}

/// Accepts only a request for a name, which this machine could not have resolved.
fn greet_as_socks(client: &mut TcpStream) -> io::Result<()> {
    let mut offer = [0; 2];
    client.read_exact(&mut offer)?;
    client.read_exact(&mut vec![0; offer[1].into()])?;
    client.write_all(&[5, 0])?;
    let expected = b"\x05\x01\x00\x03\x0erelayfile.test\x00\x50";
    let mut request = expected.map(|_| 0);
    client.read_exact(&mut request)?;
    assert_eq!(&request, expected);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])
}

#[test]
fn a_socks_proxy_carries_calls_and_the_socket_and_resolves_the_name() {
    for (variable, scheme) in [("HTTP_PROXY", "socks5"), ("http_proxy", "socks5h")] {
        let mut scene = Scene::with(&[("a", "1")]);
        let proxy = format!("{scheme}://127.0.0.1:{}", Front::start(&scene, greet_as_socks).port);
        scene.mirror.url = "http://relayfile.test".into();
        let _daemon = Process::spawn(scene.mount_command(&[]).env(variable, proxy));
        scene.wait_local("a", "1");
        scene.wait_state("the socket is open", |state| {
            state["eventListener"]["status"] == "listening"
        });
    }
}

#[test]
fn a_proxy_that_is_not_meant_for_the_service_is_passed_by() {
    let mut scene = Scene::with(&[("a", "1")]);
    let refusing = Front::start(&scene, |_| Err(io::ErrorKind::ConnectionRefused.into()));
    let proxy = format!("http://127.0.0.1:{}", refusing.port);
    // It reaches this machine, and is no loopback address, which would never be proxied.
    let host = format!("0.0.0.0:{}", scene.service.port());
    scene.mirror.url = format!("http://{host}");
    let start = |variables: &[(&str, &String)]| {
        Process::spawn(scene.mount_command(&[]).envs(variables.iter().copied()))
    };
    start(&[("HTTP_PROXY", &proxy)]).wait_for_log("the network");
    assert!(!scene.has("a"));
    for variables in [&[("HTTP_PROXY", &proxy), ("NO_PROXY", &host)][..], &[("ALL_PROXY", &proxy)]]
    {
        let daemon = start(variables);
        scene.wait_state("calls and the socket pass", |state| {
            state["writer"]["pid"] == daemon.pid()
                && state["status"] == "ready"
                && state["eventListener"]["status"] == "listening"
        });
    }
}

#[test]
fn a_run_for_another_service_is_not_answered_by_the_daemon() {
    let mut scene = Scene::with(&[]);
    let _daemon = scene.daemon(&[]);
    scene.mirror.url += "/";
    scene.sync();
    let other = Scene::with(&[]);
    scene.mirror.url = other.url.clone();
    for mode in ["--once", "--push-local-once"] {
        scene.spawn(&[mode]).wait().exits(1).says("not this --base-url");
    }
}
