//! The flags that name a server.

use clap::Args;
use engine::ConnectOptions;
use engine::internal::PasswordPrompt;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Connection")]
pub struct ConnectArgs {
    /// A database, a connection string or a URI [default: postgres]
    #[arg(short, long, value_name = "CONNSTR")]
    pub dbname: Option<String>,
    /// The server's host or socket directory [default: from postmaster.pid, if there is a DIR]
    #[arg(short, long)]
    pub host: Option<String>,
    /// The server's port [default: likewise]
    #[arg(short, long)]
    pub port: Option<String>,
    /// The role to connect as
    #[arg(short = 'U', long, value_name = "NAME")]
    pub username: Option<String>,
    /// Never ask for a password
    #[arg(short = 'w', long, overrides_with = "password")]
    pub no_password: bool,
    /// Ask for a password before connecting
    #[arg(short = 'W', long)]
    pub password: bool,
}

impl ConnectArgs {
    pub fn options(&self) -> ConnectOptions {
        let mut options = ConnectOptions::default();
        Self {
            dbname: options.dbname,
            host: options.host,
            port: options.port,
            username: options.user,
            ..
        } = self.clone();
        options.prompt = match self {
            Self { password: true, .. } => PasswordPrompt::Always,
            Self { no_password: true, .. } => PasswordPrompt::Never,
            _ => PasswordPrompt::IfNeeded,
        };
        options
    }
}
