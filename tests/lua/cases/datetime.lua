local datetime = release >= 3 and require('datetime')
local msgpack = require('msgpack')
local new, parse = datetime and datetime.new, datetime and datetime.parse

case3('fields', function() return new(), new({year = 2024, month = 2, day = -1, hour = 1, usec = 120}), new({year = -1, sec = 60}) end)
case3('timestamps', function() return new({timestamp = -1.25}), new({timestamp = 1661969274, nsec = 5, tzoffset = 180}).epoch end)
case3('bad fields', function()
    return try(new, {month = 13}), try(new, {month = 2, day = 30}), try(new, {sec = 1.5}), try(new, {nsec = 1, usec = 1}),
        try(new, {timestamp = 1, year = 1}), try(new, {year = 5879611, month = 8}), try(new, 1)
end)
case3('offsets', function() return new({tzoffset = '+03:30'}), new({tzoffset = -90}), try(new, {tzoffset = 900}) end)
case3('regions', function()
    return new({year = 2008, month = 8, tz = 'Europe/Moscow'}):totable(), new({year = 2022, tz = 'US/Eastern'}), try(new, {tz = 'No/Where'})
end)
case3('abbreviations', function() return new({tz = 'msk'}), new({tz = 'UTC'}).tzindex, datetime.TZ[238], try(new, {tz = 'EST'}) end)
case3('set changes the value in place', function()
    local time = msgpack.decode(msgpack.encode(new({year = 2020})))
    return rawequal(time:set({hour = 5, nsec = 1, tzoffset = 60}), time), time, try(time.set, time, {day = 32})
end)
case3('add and sub', function() return new():add({week = 1, msec = 1500}):sub({hour = 1}), try(new().add, new(), {year = 6e6}) end)
case3('the end of a month', function()
    return new({day = 31}) + {month = 1}, new({day = 31}) + {month = 1, adjust = 'excess'},
        new({month = 2, day = 28}) + {month = 1, adjust = 'last'}, new({year = 2020, month = 2, day = 29}) - {year = 1}
end)
case3('adding follows summer time', function() return (new({year = 2021, tz = 'Europe/Berlin'}) + {month = 6}):totable() end)
case3('a difference', function() return new({year = 2020, month = 3, nsec = 1}) - new({year = 2019, day = 31, tzoffset = 90}) end)
case3('comparison', function() return new({hour = 1, tzoffset = 60}) == new(), new() < new({nsec = 1}), new() == 1 end)
case3('format', function()
    return new({year = 2021, hour = 17, msec = 120, tz = 'MSK'}):format('%a %B %c|%D %F %T.%f %6f|%G-%V %j %U %W %I%p %s %z %Z %% %q')
end)
case3('the calendar agrees over the ages', function()
    local texts = {}
    for timestamp = -3e12, 3e12, 1234567891 do
        table.insert(texts, tostring(new({timestamp = timestamp})) .. new({timestamp = timestamp}).yday)
    end
    return require('digest').md5_hex(table.concat(texts))
end)
case3('parsing dates', function() return try(parse, '2020-W01-2'), try(parse, '2020032'), try(parse, '2020-Q2-03') end)
case3('parsing times', function()
    return try(parse, '2020-01-02T03:04:05.678+03:00'), try(parse, '20200102T0304Z'), try(parse, '2020-01-02 03:04 Europe/Moscow'),
        try(parse, '2020-01-02', {tzoffset = 60})
end)
case3('bad text', function() return try(parse, '2020-02-30'), try(parse, '2020-01-02T25:00'), try(parse, '2020-01-02T03 Foo') end)
case3('parsing by a pattern', function()
    return try(parse, '02/01/20 3:04 pm', {format = '%d/%m/%y %I:%M %p'}), try(parse, 'Thu Jan  1 03:00:00 1970', {format = '%c'}),
        try(parse, '1.125 +0300', {format = '%S.%f %z'}), try(parse, 'x', {format = '%d'})
end)
case3('its encoding is as short as can be', function() return msgpack.encode(new()):hex(), msgpack.encode(new({tz = 'MSK'})):hex() end)
case3('now', function() return math.abs(datetime.now().timestamp - os.time()) < 5, datetime.is_datetime(datetime.now()) end)
