//! Servers that misbehave in ways that PostgreSQL cannot be made to.

use pbackup_postgres::connection::{Connection, Defaults, Options, Settings};
use testkit::Scratch;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;

fn request(code: u32, body: &[u8]) -> Vec<u8> {
    let length = body.len() as u32 + 8;
    [b"R", &length.to_be_bytes()[..], &code.to_be_bytes(), body].concat()
}

/// Plays `script` to a client. Returns the client's error and all that it sent.
async fn play(script: &[u8], extra_settings: &str) -> (String, String) {
    let scratch = Scratch::new();
    let listener = UnixListener::bind(scratch.join(".s.PGSQL.1")).unwrap();
    let host = scratch.path().display();
    let options = Options {
        dbname: Some(format!("host={host} port=1 user=u password=SECRET {extra_settings}")),
        ..Options::default()
    };
    let settings = Settings::resolve_with(&options, &Defaults::default(), |_| None).unwrap();
    let serve = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut received = Vec::new();
        let _ = stream.write_all(script).await;
        let _ = stream.read_to_end(&mut received).await;
        String::from_utf8_lossy(&received).into_owned()
    };
    let (outcome, received) = tokio::join!(Connection::connect(&settings), serve);
    (outcome.unwrap_err().to_string(), received)
}

#[tokio::test]
async fn approval_is_no_substitute_for_the_scram_proof() {
    let script = [request(10, b"SCRAM-SHA-256\0\0"), request(0, b"")].concat();
    let (error, _) = play(&script, "").await;
    assert!(error.contains("instead of a SCRAM challenge"), "{error}");
}

#[tokio::test]
async fn a_forbidden_method_never_sees_the_password() {
    for setting in ["require_auth=scram-sha-256", "channel_binding=require"] {
        let (error, received) = play(&request(3, b""), setting).await;
        assert!(error.contains("rules out"), "{error}");
        assert!(received.contains("pbackup") && !received.contains("SECRET"));
    }
}

#[tokio::test]
async fn a_method_that_we_lack_is_named() {
    let (error, _) = play(&request(7, b""), "").await;
    assert!(error.contains("gss authentication, which is not supported"), "{error}");
}

#[tokio::test]
async fn silence_ends_with_the_timeout() {
    let (error, _) = play(b"", "connect_timeout=1").await;
    assert!(error.contains("no answer in time"), "{error}");
}
