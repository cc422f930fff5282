//! Answering the server's request for credentials.
//!
//! `require_auth` and `channel_binding` are checked before anything derived from the password
//! is sent, since their purpose is to keep it from an impostor.

use std::io;

use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Message};
use postgres_protocol::message::frontend;

use super::error::{Failure, ServerReport, one_line};
use super::settings::{AuthMethod, BindingPolicy, ServerEntry, Settings};
use super::wire::Wire;

/// Runs the exchange up to the server's approval. `certificate_hash` is there if the
/// connection has TLS and SCRAM can be bound to it.
pub(super) async fn authenticate(
    wire: &mut Wire,
    settings: &Settings,
    server: &ServerEntry,
    certificate_hash: Option<Vec<u8>>,
) -> Result<(), Failure> {
    let request = receive_during_startup(wire).await?;
    let method = requested_method(&request)?;
    check_policy(settings, method)?;
    let password = || {
        let user = settings.user().to_owned();
        settings.password_for(server).ok_or(Failure::NoPassword { user })
    };
    match request {
        Message::AuthenticationOk => return Ok(()),
        Message::AuthenticationCleartextPassword => {
            let password = password()?;
            wire.queue(|out| frontend::password_message(password, out))?;
        }
        Message::AuthenticationMd5Password(body) => {
            let hash = md5_hash(settings.user().as_bytes(), password()?, body.salt());
            wire.queue(|out| frontend::password_message(hash.as_bytes(), out))?;
        }
        Message::AuthenticationSasl(body) if method == AuthMethod::Scram => {
            let (mechanism, binding) = choose_scram(&body, settings.binding, certificate_hash)?;
            run_scram(wire, mechanism, ScramSha256::new(password()?, binding)).await?;
        }
        _ => {
            return Err(Failure::Authentication(format!(
                "the server asks for {} authentication, which is not supported\
                 \nhint: Allow scram-sha-256, peer or cert for this user in pg_hba.conf.",
                method.name()
            )));
        }
    }
    match receive_during_startup(wire).await? {
        Message::AuthenticationOk => Ok(()),
        _ => Err(Failure::unexpected("after the password")),
    }
}

/// Before the session has started, every error is final.
pub(super) async fn receive_during_startup(wire: &mut Wire) -> Result<Message, Failure> {
    match wire.receive().await? {
        Message::ErrorResponse(body) => Err(Failure::Server(ServerReport::new(body.fields())?)),
        message => Ok(message),
    }
}

fn requested_method(request: &Message) -> Result<AuthMethod, Failure> {
    Ok(match request {
        Message::AuthenticationOk => AuthMethod::None,
        Message::AuthenticationCleartextPassword => AuthMethod::Password,
        Message::AuthenticationMd5Password(_) => AuthMethod::Md5,
        Message::AuthenticationSasl(body) if offers(body, "OAUTHBEARER")? => AuthMethod::Oauth,
        Message::AuthenticationSasl(_) => AuthMethod::Scram,
        Message::AuthenticationGss => AuthMethod::Gss,
        Message::AuthenticationSspi => AuthMethod::Sspi,
        _ => return Err(Failure::unexpected("instead of an authentication request")),
    })
}

fn check_policy(settings: &Settings, method: AuthMethod) -> Result<(), Failure> {
    let setting = if !settings.allowed_methods.contains(&method) {
        "require_auth"
    } else if settings.binding == BindingPolicy::Require && method != AuthMethod::Scram {
        "channel_binding=require"
    } else {
        return Ok(());
    };
    Err(Failure::Authentication(format!(
        "the server chose the authentication method {:?}, which {setting} rules out\
         \nhint: Check pg_hba.conf.",
        method.name()
    )))
}

fn offers(body: &AuthenticationSaslBody, mechanism: &str) -> Result<bool, Failure> {
    let found = body.mechanisms().any(|offered| Ok(offered == mechanism));
    found.map_err(Failure::malformed)
}

fn choose_scram(
    body: &AuthenticationSaslBody,
    policy: BindingPolicy,
    certificate_hash: Option<Vec<u8>>,
) -> Result<(&'static str, ChannelBinding), Failure> {
    match certificate_hash.filter(|_| policy != BindingPolicy::Disable) {
        Some(hash) if offers(body, SCRAM_SHA_256_PLUS)? => {
            Ok((SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)))
        }
        _ if policy == BindingPolicy::Require => Err(Failure::Authentication(
            "channel_binding=require cannot be met\
             \ndetail: To work, it needs TLS, and a server certificate signed with RSA or ECDSA."
                .into(),
        )),
        _ if !offers(body, SCRAM_SHA_256)? => {
            Err(Failure::Protocol("no known SASL mechanism".into()))
        }
        // Saying that we could have bound lets the server notice an offer removed on the way.
        Some(_) => Ok((SCRAM_SHA_256, ChannelBinding::unrequested())),
        None => Ok((SCRAM_SHA_256, ChannelBinding::unsupported())),
    }
}

async fn run_scram(
    wire: &mut Wire,
    mechanism: &str,
    mut scram: ScramSha256,
) -> Result<(), Failure> {
    let failed = |cause: io::Error| {
        let cause = one_line(&cause.to_string());
        Failure::Authentication(format!("could not accept the server's side of SCRAM: {cause}"))
    };
    wire.queue(|out| frontend::sasl_initial_response(mechanism, scram.message(), out))?;
    let Message::AuthenticationSaslContinue(challenge) = receive_during_startup(wire).await? else {
        return Err(Failure::unexpected("instead of a SCRAM challenge"));
    };
    scram.update(challenge.data()).map_err(failed)?;
    wire.queue(|out| frontend::sasl_response(scram.message(), out))?;
    // The server has to prove that it knows the password too; its mere approval will not do.
    let Message::AuthenticationSaslFinal(proof) = receive_during_startup(wire).await? else {
        return Err(Failure::unexpected("instead of a SCRAM proof"));
    };
    scram.finish(proof.data()).map_err(failed)
}
