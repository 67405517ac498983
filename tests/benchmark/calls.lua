-- Goes round the sessions, with the next tool on each round. For one wrk thread.
-- Arguments: the first call's number, how many calls (0: until time is up), how many sessions,
-- a connection's mean pause in ms, the request head with a format for the session's number,
-- then one body for each tool. A blank in a body is filled with random digits for each call.
local ffi = require("ffi")
ffi.cdef("int getpid(void); int kill(int pid, int signal);")
local SIGINT = 2
local BLANK = "############"

-- Heads and bodies are built apart, because every pairing would take up to a gigabyte.
local heads, bodies = {}, {}
local number, last, has_blank

function init(args)
    number = tonumber(args[1])
    last = args[2] ~= "0" and number + tonumber(args[2])
    for session = 1, tonumber(args[3]) do
        heads[session] = args[5]:format(session)
    end
    bodies = { unpack(args, 6) }
    has_blank = bodies[1]:find(BLANK, 1, true)
    math.randomseed(ffi.C.getpid())
    local pause = tonumber(args[4])
    -- wrk paces only if this exists. It is random, or the connections would send in bursts.
    if pause > 0 then
        function delay()
            return math.random(0, 2 * pause)
        end
    end
end

function request()
    if number == last then
        wrk.thread:stop()
        -- Otherwise wrk's main thread sleeps out the duration.
        ffi.C.kill(ffi.C.getpid(), SIGINT)
    end
    local head, body = heads[number % #heads + 1], bodies[math.floor(number / #heads) % #bodies + 1]
    number = number + 1
    if has_blank then
        body = body:gsub(BLANK, ("%012d"):format(math.random(0, 1e12 - 1)), 1)
    end
    return head .. body
end

function done(summary, latency)
    local e = summary.errors
    local errors = e.connect + e.read + e.write + e.status + e.timeout
    print(summary.requests, errors, summary.duration, latency:percentile(50))
end
