-- The names that the module socket has for the host's numbers.

local native = ...

local names = {
    family = native.constants('family'),
    type = native.constants('type'),
    message = native.constants('message'),
    lookup = native.constants('lookup'),
    option = native.constants('option'),
    protocol = {ip = 0, icmp = 1, tcp = 6, udp = 17, ipv6 = 41, ['ipv6-icmp'] = 58, sctp = 132},
}

-- Takes a number or a name.
function names.number(group, given)
    if type(given) == 'number' then
        return given
    end
    return names[group][group == 'family' and tostring(given):gsub('^PF_', 'AF_'):gsub('_LOCAL$', '_UNIX') or given]
end

local function name_of(group, number)
    for name, own in pairs(names[group]) do
        if own == number and number ~= 0 then
            return name
        end
    end
    return number
end

-- Gives the table that a script sees for an address from a native.
function names.address(address, kind, protocol)
    return address and {
        family = name_of('family', address.family), host = address.host, port = address.port or address.path,
        type = name_of('type', kind), protocol = name_of('protocol', protocol),
    }
end

return names
