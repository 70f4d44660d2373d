//! The numbers that the host's system calls take, by their names in C.

use std::collections::BTreeMap;

use crate::lua::natives::Natives;

macro_rules! named {
    ($($name:ident)*) => { BTreeMap::from([$((stringify!($name), i64::from(libc::$name))),*]) };
}

fn group(name: &str) -> Option<BTreeMap<&'static str, i64>> {
    Some(match name {
        "open" => named!(
            O_APPEND O_ASYNC O_CLOEXEC O_CREAT O_DIRECT O_DIRECTORY O_EXCL O_LARGEFILE O_NDELAY O_NOATIME O_NOCTTY
            O_NOFOLLOW O_NONBLOCK O_PATH O_RDONLY O_RDWR O_SYNC O_TMPFILE O_TRUNC O_WRONLY
        ),
        "mode" => named!(
            S_IRUSR S_IWUSR S_IXUSR S_IRWXU S_IRGRP S_IWGRP S_IXGRP S_IRWXG S_IROTH S_IWOTH S_IXOTH S_IRWXO
        ),
        "seek" => named!(SEEK_SET SEEK_CUR SEEK_END SEEK_DATA SEEK_HOLE),
        "family" => named!(AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_PACKET),
        "type" => named!(SOCK_STREAM SOCK_DGRAM SOCK_SEQPACKET SOCK_RAW SOCK_RDM),
        "message" => named!(
            MSG_CONFIRM MSG_DONTROUTE MSG_DONTWAIT MSG_EOR MSG_ERRQUEUE MSG_MORE MSG_NOSIGNAL MSG_OOB MSG_PEEK
            MSG_TRUNC MSG_WAITALL
        ),
        "lookup" => {
            named!(AI_ADDRCONFIG AI_ALL AI_CANONNAME AI_NUMERICHOST AI_NUMERICSERV AI_PASSIVE AI_V4MAPPED)
        }
        "option" => named!(
            SOL_SOCKET SO_ACCEPTCONN SO_BINDTODEVICE SO_BROADCAST SO_DEBUG SO_DOMAIN SO_DONTROUTE SO_ERROR SO_KEEPALIVE
            SO_LINGER SO_MARK SO_OOBINLINE SO_PASSCRED SO_PRIORITY SO_PROTOCOL SO_RCVBUF SO_RCVBUFFORCE SO_RCVLOWAT
            SO_REUSEADDR SO_REUSEPORT SO_SNDBUF SO_SNDBUFFORCE SO_SNDLOWAT SO_TIMESTAMP SO_TYPE
            TCP_CORK TCP_DEFER_ACCEPT TCP_KEEPCNT TCP_KEEPIDLE TCP_KEEPINTVL TCP_MAXSEG TCP_NODELAY TCP_QUICKACK
            TCP_SYNCNT TCP_USER_TIMEOUT
        ),
        "signal" => named!(
            SIGABRT SIGALRM SIGBUS SIGCHLD SIGCONT SIGFPE SIGHUP SIGILL SIGINT SIGIO SIGIOT SIGKILL SIGPIPE SIGPOLL
            SIGPROF SIGPWR SIGQUIT SIGSEGV SIGSTKFLT SIGSTOP SIGSYS SIGTERM SIGTRAP SIGTSTP SIGTTIN SIGTTOU SIGURG
            SIGUSR1 SIGUSR2 SIGVTALRM SIGWINCH SIGXCPU SIGXFSZ
        ),
        _ => return None,
    })
}

pub fn register(natives: &mut Natives) {
    natives.plain("constants", |name: String| Ok(group(&name)));
}
