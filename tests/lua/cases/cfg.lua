local fiber = require('fiber')
local s = box.schema.space.create('s')
s:create_index('id')

case('what scripts read', function()
    return type(box.cfg), box.cfg.read_only, box.cfg.wal_mode, box.cfg.log, box.cfg.listen, box.cfg.replication, box.cfg.memtx_dir,
        box.cfg.log_level, box.cfg.checkpoint_count, box.cfg.replication_timeout
end)
case('changing an option', function()
    box.cfg({checkpoint_count = 5, replication_timeout = 0.5, too_long_threshold = 2})
    return box.cfg.checkpoint_count, box.cfg.replication_timeout, box.cfg.too_long_threshold, try(box.cfg), try(box.cfg, {})
end)
case('an unknown option', function() return try(box.cfg, {lisen = 1}), (pcall(box.cfg, 1)) end)
case('a value of the wrong type', function()
    return try(box.cfg, {read_only = 'yes'}), select(2, pcall(box.cfg, {checkpoint_count = 'a'})).code, box.cfg.read_only,
        box.cfg.checkpoint_count
end)
case('a fixed option', function()
    return try(box.cfg, {wal_mode = 'none'}), try(box.cfg, {wal_mode = 'write'}), try(box.cfg, {memtx_dir = 'other'})
end)
case3('the options of the third release', function()
    return box.cfg.election_mode, box.cfg.memtx_use_mvcc_engine, box.info.election.state
end)
case('read_only', function()
    box.cfg({read_only = true})
    local seen = {box.info.ro, select(2, pcall(s.insert, s, {1})).code, try(box.ctl.wait_ro, 1), try(box.ctl.wait_rw, 0.001)}
    box.cfg({read_only = false})
    return seen, box.info.ro, s:insert({1})
end)
case('wait_rw wakes', function()
    box.cfg({read_only = true})
    local done = fiber.channel(1)
    fiber.create(function() box.ctl.wait_rw() done:put(box.info.ro) end)
    box.cfg({read_only = false})
    return done:get(30)
end)
case('info', function()
    local info, lsn = box.info(), box.info.lsn
    s:replace({2})
    return info.status, info.id, #info.uuid, info.replication[1].id, box.info.lsn - lsn, box.info.vclock[1] == box.info.lsn,
        type(info.uptime), type(info.pid), type(info.version), type(info.signature), box.info.missing
end)
case('statistics', function()
    return type(box.stat().INSERT.total), type(box.stat.SELECT.rps), type(box.slab.info().quota_used), type(box.runtime.info().lua),
        type(box.info.memory().data), type(box.stat.net().CONNECTIONS.current)
end)
case('a snapshot', function() return box.snapshot() end)
