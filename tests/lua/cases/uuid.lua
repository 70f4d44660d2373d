local uuid, msgpack = require('uuid'), require('msgpack')
local TEXT = '64d22e4d-ac92-4a23-899a-e59f34af5479'
local id = uuid.fromstr(TEXT:upper())

case('a new one is of version 4', function() return uuid.str():find('^%x+%-%x+%-4%x+%-[89ab]%x+%-%x+$'), #uuid.bin(), uuid() == uuid() end)
case('text', function() return id, id:str(), uuid.NULL, uuid.NULL:isnil(), id:isnil() end)
case('bad text gives nil', function() return uuid.fromstr('x'), uuid.fromstr((TEXT:gsub('-', ''))), uuid.fromstr((TEXT:gsub('6', 'g'))) end)
case('byte orders', function() return id:bin():hex(), id:bin('b'):hex(), uuid.frombin(id:bin()), uuid.frombin(id:bin('n'), 'n') end)
case('bad arguments', function() return try(uuid.fromstr, 1), try(uuid.frombin, 'x'), try(id.bin, id, 'x'), try(id.str) end)
case3('comparison', function() return id == TEXT, id == 1, uuid.NULL < id, id <= TEXT, try(function() return id < 'x' end) end)
case3('it survives MessagePack', function() return msgpack.encode(id):hex(), uuid.is_uuid((msgpack.decode(msgpack.encode(id)))) end)
