local errno = require('errno')

case('the names have the numbers of Linux', function()
    return errno.EPERM, errno.ENOENT, errno.EAGAIN, errno.EWOULDBLOCK, errno.ELOOP, errno.ENOMSG, errno.EPROTO, errno.ENOTSOCK,
        errno.ETIMEDOUT, errno.EINPROGRESS, errno.EDQUOT, errno.ECANCELED, errno.EOTHER
end)

case('strerror takes a number, or else the last error', function()
    errno(errno.EPIPE)
    return errno.strerror(), errno.strerror(errno.EINVAL), errno.strerror(9999)
end)

case('a failed call sets it', function()
    require('fio').stat('missing')
    return errno()
end)
